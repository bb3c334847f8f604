//! Holds `/openapi.json` to the routes that the admin port has, and to what they answer.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Reply, Stub, chat, fleet, setting};

const METHODS: [&str; 5] = ["get", "post", "put", "patch", "delete"];
/// axum cannot list its routes, so they are read from where they are declared.
const DECLARATIONS: &str = include_str!("../../host/src/admin/routes.rs");

/// Follows a reference, and makes one object of the parts of an `allOf`.
fn resolved(description: &Value, schema: &Value) -> Value {
    if let Some(reference) = schema["$ref"].as_str() {
        return resolved(description, description.pointer(&reference[1..]).unwrap());
    }
    let Some(parts) = schema["allOf"].as_array() else { return schema.clone() };
    let mut whole = json!({"type": "object", "properties": {}, "required": []});
    for part in parts.iter().map(|part| resolved(description, part)) {
        whole["properties"]
            .as_object_mut()
            .unwrap()
            .extend(part["properties"].as_object().cloned().unwrap_or_default());
        whole["required"].as_array_mut().unwrap().extend(part["required"].as_array().cloned().unwrap_or_default());
        if let Some(others) = part.get("additionalProperties") {
            whole["additionalProperties"] = others.clone();
        }
    }
    whole
}

/// The part of JSON Schema that the description uses. A field that it does not name is a mismatch.
fn fits(description: &Value, schema: &Value, value: &Value) -> bool {
    let schema = &resolved(description, schema);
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
    schema.as_object().is_none_or(|keys| keys.keys().all(|key| key == "description"))
        || list("type").iter().any(is_of)
        || list("oneOf").iter().any(|choice| fits(description, choice, value))
}

#[tokio::test]
async fn the_description_has_every_route_and_method_and_no_other() {
    let (gateway, _stubs) = fleet(1, &[]).await;
    let description = gateway.manage("GET /openapi.json").await.json();
    let paths = description["paths"].as_object().unwrap();
    let stem = |path: &str| path.split('{').next().unwrap().to_owned();
    let declared = DECLARATIONS.split("(\"/").skip(1);
    let declared: BTreeSet<_> = declared.map(|rest| stem(&format!("/{}", rest.split('"').next().unwrap()))).collect();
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
    let gone = Stub::start("gone").await;
    gateway.manage(&format!("POST /add_worker?url={}", gone.url())).await;
    gateway.all_healthy().await;
    gateway.manage(&format!("POST /remove_worker?url={}", gone.url())).await;
    let mut called = 0;
    for (path, operations) in description["paths"].as_object().unwrap() {
        for (method, operation) in operations.as_object().unwrap() {
            let push = json!({"policy": "random", "model": "m"});
            for _ in 0..2 {
                gateway.manage_with("PUT /admin/policy", push.clone()).await;
            }
            let filter = json!({"filter": "match_label", "name": "f", "settings": {"header": "a", "label": "b"}});
            gateway.manage_with("PUT /admin/filter", filter.clone()).await;
            gateway.manage_with("POST /workers", json!({"url": url})).await;
            let target = path.replace("{request_id}", "mine").replace("{worker}", &url).replace("{path}", "pause");
            let target = target.replace("{model}", "gone");
            let candidate = if path.contains("filter") { filter.clone() } else { json!({"policy": "random"}) };
            let is_for_candidate = path.ends_with("/shadow") || path.ends_with("/trial");
            if is_for_candidate {
                gateway.manage_with(&format!("PUT {path}"), candidate.clone()).await;
                gateway.manage("DELETE /admin/policy/trial").await;
            }
            let (query, body) = match path.as_str() {
                _ if is_for_candidate => (String::new(), candidate),
                "/admin/policy" | "/admin/policy/rollback" => ("model=m".to_owned(), push),
                "/admin/filter" if method == "put" => (String::new(), filter),
                "/admin/filter" | "/admin/filter/rollback" => ("name=f".to_owned(), filter),
                _ => (format!("request_id=mine&url={url}"), json!({"url": url})),
            };
            let reply = gateway.manage_with(&format!("{} {target}?{query}", method.to_uppercase()), body).await;
            let kind = reply.header("content-type").split(';').next().unwrap();
            let value = if kind == "application/json" { reply.json() } else { json!("text") };
            let schema = &operation["responses"]["200"]["content"][kind]["schema"];
            assert!(
                reply.status == 200 && schema.is_object() && fits(&description, schema, &value),
                "{method} {path}: {reply:?}"
            );
            called += 1;
        }
    }
    assert!(called > 20);
    for (line, name) in [("GET /workers/none", "Problem"), ("GET /admin/decisions/none", "Error")] {
        let answer = gateway.manage(line).await.json();
        assert!(fits(&description, &description["components"]["schemas"][name], &answer), "{answer}");
    }
}

#[tokio::test]
#[ignore = "needs the openapi-spec-validator Python package"]
async fn the_description_is_valid() {
    let file = tempfile::Builder::new().suffix(".json").tempfile().unwrap();
    std::fs::write(&file, fleet(1, &[]).await.0.manage("GET /openapi.json").await.body).unwrap();
    let mut python = Command::new(setting("POINTSMAN_TEST_PYTHON"));
    python.args(["-m", "openapi_spec_validator"]).arg(file.path());
    let output = python.output().unwrap();
    assert!(output.status.success(), "{output:?}");
}
