//! Holds `/openapi.json` to the routes that the admin port has, and to what they answer.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Reply, chat, fleet, setting};

const METHODS: [&str; 5] = ["get", "post", "put", "patch", "delete"];
/// axum cannot list its routes, so they are read from where they are declared.
const DECLARATIONS: [&str; 2] =
    [include_str!("../../host/src/admin.rs"), include_str!("../../host/src/admin/management.rs")];

/// The part of JSON Schema that the description uses. A field that it does not name is a mismatch.
fn fits(description: &Value, schema: &Value, value: &Value) -> bool {
    if let Some(reference) = schema["$ref"].as_str() {
        return fits(description, description.pointer(&reference[1..]).unwrap(), value);
    }
    let list =
        |key: &str| schema[key].as_array().cloned().unwrap_or_else(|| schema.get(key).cloned().into_iter().collect());
    let is_of = |kind: &Value| match value {
        Value::Null => kind == "null",
        Value::Bool(_) => kind == "boolean",
        Value::Number(number) => kind == "number" || (kind == "integer" && !number.is_f64()),
        Value::String(_) => kind == "string" && (list("enum").is_empty() || list("enum").contains(value)),
        Value::Array(items) => kind == "array" && items.iter().all(|item| fits(description, &schema["items"], item)),
        Value::Object(members) => {
            let member_fits = |(name, value): (&String, &Value)| {
                let named = schema["properties"].get(name).or(schema.get("additionalProperties"));
                named.map_or(schema["properties"].is_null(), |schema| fits(description, schema, value))
            };
            let has = |name: &Value| members.contains_key(name.as_str().unwrap());
            kind == "object" && members.iter().all(member_fits) && list("required").iter().all(has)
        }
    };
    *schema == json!({})
        || list("type").iter().any(is_of)
        || list("oneOf").iter().any(|it| fits(description, it, value))
}

#[tokio::test]
async fn the_description_has_every_route_and_method_and_no_other() {
    let (gateway, _stubs) = fleet(1, &[]).await;
    let description = gateway.manage("GET /openapi.json").await.json();
    let paths = description["paths"].as_object().unwrap();
    let stem = |path: &str| path.split('{').next().unwrap().to_owned();
    let declared = DECLARATIONS.iter().flat_map(|source| source.split("(\"/").skip(1));
    let mut declared: BTreeSet<_> =
        declared.map(|rest| stem(&format!("/{}", rest.split('"').next().unwrap()))).collect();
    declared.insert("/admin/broadcast/".to_owned());
    assert_eq!(declared, paths.keys().map(|path| stem(path)).collect());
    for (path, method) in paths.keys().flat_map(|path| METHODS.map(|method| (path, method))) {
        let reply = gateway.manage(&format!("{} {}", method.to_uppercase(), path.replace(['{', '}'], ""))).await;
        assert_eq!(reply.status != 405, paths[path][method].is_object(), "{method} {path}: {reply:?}");
    }
}

#[tokio::test]
async fn every_operation_answers_as_described() {
    let (gateway, stubs) = fleet(1, &[]).await;
    Reply::of(gateway.chat(&chat("hello")).header("x-request-id", "mine")).await.served_by();
    let (description, url) = (gateway.manage("GET /openapi.json").await.json(), stubs[0].url());
    let mut called = 0;
    for (path, operations) in description["paths"].as_object().unwrap() {
        for (method, operation) in operations.as_object().unwrap() {
            let push = json!({"policy": "random", "model": "m"});
            for _ in 0..2 {
                gateway.manage_with("PUT /admin/policy", push.clone()).await;
            }
            gateway.manage_with("POST /workers", json!({"url": url})).await;
            let target = path.replace("{request_id}", "mine").replace("{worker}", &url).replace("{path}", "pause");
            let (query, body) = match path.as_str() {
                "/admin/policy" | "/admin/policy/rollback" => ("model=m".to_owned(), push),
                _ => (format!("request_id=mine&url={url}"), json!({"url": url})),
            };
            let reply = gateway.manage_with(&format!("{} {target}?{query}", method.to_uppercase()), body).await;
            let kind = reply.header("content-type").split(';').next().unwrap();
            let value = if kind == "application/json" { reply.json() } else { json!("text") };
            let schema = &operation["responses"]["200"]["content"][kind]["schema"];
            assert!(reply.status == 200 && fits(&description, schema, &value), "{method} {path}: {reply:?}");
            called += 1;
        }
    }
    assert!(called > 20);
    for (line, name) in [("GET /workers/none", "Problem"), ("GET /admin/decisions/none", "Error")] {
        let answer = gateway.manage(line).await.json();
        assert!(fits(&description, &description["components"]["schemas"][name], &answer), "{answer}");
    }
}

#[test]
#[ignore = "needs the openapi-spec-validator Python package"]
fn the_description_is_valid() {
    let mut python = Command::new(setting("POINTSMAN_TEST_PYTHON"));
    python.args(["-m", "openapi_spec_validator", concat!(env!("CARGO_MANIFEST_DIR"), "/src/admin/openapi.json")]);
    let output = python.output().unwrap();
    assert!(output.status.success(), "{output:?}");
}
