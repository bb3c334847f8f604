use pointsman_sdk::testing::{Charge, assert_always_routes, routed};
use pointsman_sdk::{Filter, Kind, Request, Verdict, Workers, configure, configure_filter};
use serde_json::{Value as Json, json};

use crate::compile::{Compiler, Per};
use crate::filter::CelFilter;
use crate::json::to_json;
use crate::policy::CelPolicy;
use crate::types::Type;

fn request() -> Request {
    let body = json!({
        "user": "ann", "n": 2, "temperature": 0.5, "stop": null, "id": 9007199254740993_u64, "a/b": {"~": 1},
        "messages": [{"role": "system", "content": "secret"}, {"role": "user", "content": [{"type": "text"}]}],
    });
    let request = Request::default().with_header("x-zone", "eu").with_header("x-count", "12").with_text("héllo");
    request.with_body(&body.to_string()).with_prompt_tokens(9000).with_tenant("acme", 2).with_media("image", 1)
}

fn workers() -> Workers {
    let workers = Workers::new(3).with_label("zone", [Some("eu"), Some("us"), None]).with_in_flight([4, 1, 9]);
    workers.with_cached_tokens([8000, 0, 0]).with_gauge("waiting", [Some(2.0), None, Some(0.0)])
}

fn data() -> Json {
    json!({
        "banned": ["bob", "ann"], "ids": [7, 9007199254740993_u64], "weight": 1.5, "pattern": "^h.l",
        "tenants": {"acme": {"users": ["ann"], "limit": 5}},
    })
}

thread_local! {
    static COMPILER: Compiler = Compiler::new(data()).unwrap();
}

/// The expression's value for each worker.
fn values(source: &str) -> Result<Json, String> {
    let mut expression = COMPILER.with(|compiler| compiler.compile("it", &source.into(), Per::Worker, &Type::Any))?;
    let values = expression.for_each_worker(&request(), &workers(), to_json);
    expression.root.fast_path = None;
    assert_eq!(
        values,
        expression.for_each_worker(&request(), &workers(), to_json),
        "the fast path differs for {source}"
    );
    values.map(Json::from)
}

#[track_caller]
fn assert_give(expected: Json, sources: &[&str]) {
    for source in sources {
        assert_eq!(values(source), Ok(json!([expected, expected, expected])), "{source}");
    }
}

fn filter(settings: Json) -> Result<CelFilter, String> {
    configure_filter(&settings.to_string())
}

#[test]
fn inputs_are_read_in_each_spelling() {
    assert_give(
        json!(true),
        &[
            r#"request.headers["X-Zone"] == "eu" && request.header("x-zone") == "eu" && "x-zone" in request.headers"#,
            "request.prompt_tokens == 9000 && request.prompt_tokens() == 9000 && request.tenant == 'acme'",
            "request.body.user == 'ann' && request.field('/user') == 'ann' && request.body['a/b']['~'] == 1",
            "request.body.messages[0].role == 'system' && request.body.messages[request.body.n - 1].role == 'user'",
            "has(request.body.messages) && 'user' in request.body && size(request.body.messages) == 2",
            "request.body.messages.exists(m, type(m.content) == list && m.content[0].type == 'text')",
            "request.media.image == 1 && request.media('audio') == 0",
            "request.text(2) == 'hé' && request.text.matches(data.pattern) && !request.text.matches('^x')",
            "request.headers['x-' + 'zone'].upperAscii().substring(0, size('ab') - 1) == 'E'",
            "workers.count == 3 && worker.count == 3 && size(workers) == 3 && workers.size() == 3",
            "workers.exists_one(w, w.labels.zone == 'us') && !workers.all(w, w.in_flight > 1)",
            "workers.filter(w, w.in_flight > 1).map(w, w.in_flight) == [4, 9]",
            "data.tenants[request.tenant].limit == 5 && request.body.user in data.tenants[request.tenant].users",
            "request.body.id in data.ids && 7.0 in data.ids && !(9007199254740992 in data.ids) && data.banned[1] == 'ann'",
            "9007199254740993 != 9007199254740992 && request.body.id > 9007199254740992 && int('9007199254740993') in data.ids",
            "string(int('1234567890123456789')) == '1234567890123456789' && matches(request.tenant, 'cm')",
            "min(request.max_output_tokens, 100) == 100 && max(workers.map(w, w.gauge('waiting'))) == 2 && min([]) == null",
            "hash('a') >= 0 && hash('a') < 1 && hash('a') != hash('b') && hash([1]) == hash([1.0])",
            "{1: 'a'}[1] == 'a' && {'k': 2}.k == 2 && 'a,b'.split(',').join('-') == 'a-b'",
        ],
    );
    for (source, expected) in [
        ("worker.in_flight * 1000 - worker.cached_tokens", json!([-4000, 1000, 9000])),
        ("worker.in_flight - min(workers.map(w, w.in_flight))", json!([3, 0, 8])),
        ("size(workers.filter(w, w.in_flight < worker.in_flight))", json!([1, 0, 2])),
        ("workers.exists(worker, worker.in_flight == 9) ? worker.in_flight : 0", json!([4, 1, 9])),
        (
            "[worker.labels.zone == 'eu', worker.labels.zone == 'EU']",
            json!([[true, false], [false, false], [false, false]]),
        ),
        ("worker.labels.zone == worker.labels.zone", json!([true, true, false])),
        ("worker.labels.zone != request.session", json!([true, true, true])),
        ("worker.labels.zone", json!(["eu", "us", null])),
        ("worker.label_equals('zone', 'US')", json!([false, true, false])),
        ("[worker.gauge('waiting'), worker.gauge('waiting', 7)]", json!([[2, 2], [null, 7], [0, 0]])),
    ] {
        assert_eq!(values(source), Ok(expected), "{source}");
    }
}

#[test]
fn every_input_of_the_wit_has_its_python_name() {
    let wit = include_str!("../../../wit/policy.wit");
    let resources = &wit[wit.find("resource request").unwrap()..wit.find("resource outcome").unwrap()];
    let methods =
        resources.lines().filter(|line| line.contains(") -> ")).map(|line| line.trim().split(':').next().unwrap());
    let inputs = crate::inputs::all();
    let lacking = methods.filter(|method| inputs.iter().all(|input| input.name != method.replace('-', "_")));
    assert_eq!(Vec::from_iter(lacking), ["long-field"], "`field` reads members of any length");
}

#[test]
fn whole_and_fractional_numbers_mix() {
    assert_give(
        json!(3.5),
        &[
            "7 / 2",
            "1 + 2.5",
            "request.body.n * data.weight + request.body.temperature",
            "size('abc') + 0.5",
            "int(request.headers['x-count']) % 8.5",
            "math.least(4, 3.5, 9u)",
            "max(3.5, request.body.n)",
            "-(-3.5)",
        ],
    );
}

#[test]
fn what_is_absent_matches_nothing() {
    let absent = ["request.headers['x-no']", "request.session", "request.body.no.such", "request.body.stop"];
    for text in absent.into_iter().chain(["data.tenants[request.body.user].name", "request.headers[request.session]"]) {
        let tests =
            ["X == 'a'", "X == X", "'a' < X", "X in data.banned", "X in [X]", "X.startsWith('')", "'a'.contains(X)"];
        for test in tests.into_iter().chain(["X.matches('')", "size(X) >= 0", "X + 'a' == 'a'", "X != null"]) {
            assert_give(json!(false), &[&test.replace('X', text)]);
            assert_give(json!(true), &[&format!("!({})", test.replace('X', text))]);
        }
        assert_give(json!(true), &[&format!("{text} != 'a' && {text}.orValue('b') == 'b' && {text} == null")]);
        assert_give(json!(null), &[text, &format!("true ? {text}.trim() : 'a'")]);
    }
    assert_give(
        json!(false),
        &[
            "request.max_output_tokens > 0 || request.max_output_tokens <= 0",
            "request.tenant_limit('tokens_per_day') * 2 < 1e99",
            "request.body.tools.all(tool, true) || request.body.stream || has(data.no) || has(request.body.stop)",
            "request.headers[?'x-no'].hasValue() || worker.label_equals('zone', request.session)",
        ],
    );
    assert_eq!(values("worker.labels.zone == request.headers['x-no']"), Ok(json!([false, false, false])));
    assert_eq!(values("worker.labels.zone != 'eu'"), Ok(json!([false, true, true])));
}

#[test]
fn a_mistake_is_refused_with_its_column_and_the_nearest_name() {
    for (source, expected) in [
        ("request.promt_tokens > 1", "column 9: the request has no `promt_tokens`; the nearest is `prompt_tokens`"),
        ("'é' == 'é' && reqest.id == ''", "column 15: there is no `reqest`; the nearest is `request`"),
        (
            "true &&\n  workers.all(w, w.inflight > 1)",
            "line 2, column 20: a worker has no `inflight`; the nearest is `in_flight`",
        ),
        ("'a' in data.baned", "column 13: the data has no `baned`; the nearest is `banned`"),
        ("request.id.startswith('a')", "column 12: there is no method `startswith`; the nearest is `startsWith`"),
        ("request.media('imgae') > 0", "column 16: `media` has no `imgae`; the nearest is `image`"),
        ("request.url_path == ''", "the nearest is `path`"),
        ("has(request.headers['x-a'])", "write 'b' in a"),
        ("'Authorization' in request.headers", "always reads as absent"),
        ("request.tenant == acme", "Text needs quotes"),
        ("worker.in_flight > 1", "column 1: only `keep`"),
        ("request.prompt_tokens", "this is a number, and must be true or false"),
        (
            "request.headers['x-count'] > 5",
            "column 30: this is a number, and must be text; double() and string() convert",
        ),
        ("request.headers['x-count'] in data.ids", "this is text, and must be a number"),
        ("'a' in request.tenant", "`in` needs a list or a map"),
        ("request.id.matches('(')", "column 20: regex parse error"),
        ("request.id.contains()", "`contains` takes 1 argument"),
        ("data.banned.exists(name, request.may_use_model(name))", "cannot depend on a worker or a loop"),
        ("request.prompt_tokens >", "column 24"),
        ("request.tenant = 'a'", "column 16"),
        ("", "`when`"),
        (&"1 + ".repeat(2000), "more than 4096 bytes"),
    ] {
        let refusal = filter(json!({"when": source, "reject": "no", "data": data()})).err().expect(source);
        assert!(refusal.starts_with("`when`") && refusal.contains(expected), "{source}: {refusal}");
    }
}

#[test]
fn settings_that_could_not_work_are_refused() {
    for (settings, expected) in [
        (json!({"when": true}), "would do nothing"),
        (json!({"reject": "no", "keep": true}), "`keep` would never apply"),
        (json!({"reject": "no", "status": 200}), "from 400 to 599"),
        (json!({"keep": true, "status": 429}), "`status` needs `reject`"),
        (json!({"keep": true, "key": "request.id"}), "`key` needs"),
        (json!({"set": {"seed": 1}}), "starts with `/`"),
        (json!({"keep": true, "kind": "wait"}), "requirement, room or cache"),
        (json!({"requests_per_minute": -1}), "cannot be below 0"),
        (json!({"cost": 1}), "unknown setting `cost`"),
    ] {
        let refusal = filter(settings).err().expect(expected);
        assert!(refusal.contains(expected), "{refusal}");
    }
}

#[test]
fn another_error_refuses_the_request_and_quotes_none_of_it() {
    let secret = "request.body.messages[0].content";
    for test in [
        "X > 1",
        "X * 2 > 1",
        "int(X) > 1",
        "X",
        "X && true",
        "-X > 0",
        "X % 2 > 0",
        "request.text(X) == ''",
        "{X: 1, X: 2} == {}",
    ] {
        let mut filter = filter(json!({"when": test.replace('X', secret), "reject": "no"})).unwrap();
        let Verdict::Error(message) = filter.apply(&request(), &workers()) else { panic!("{test}") };
        assert!(message.starts_with("`when`: ") && !message.contains("secret"), "{message}");
    }
}

#[test]
fn a_long_member_of_the_body_is_read_or_is_an_error_and_never_absent() {
    let verdict = |when: &str, bytes: usize| {
        let request = Request::default().with_body(&json!({"tools": ["t".repeat(bytes)]}).to_string());
        filter(json!({"when": when, "reject": "no"})).unwrap().apply(&request, &workers())
    };
    assert!(matches!(verdict("size(request.body.tools) > 0", 100_000), Verdict::Reject { status: 403, .. }));
    assert!(matches!(verdict("size(request.body.tools) > 0", 16 << 20), Verdict::Error(_)));
    assert!(matches!(verdict("has(request.body.tools)", 16 << 20), Verdict::Reject { .. }));
    assert_eq!(verdict("false && size(request.body.tools) > 0", 16 << 20), Verdict::KeepAll);

    let (long, settings) =
        (Request::default().with_text("a".repeat(16 << 20)), json!({"when": "request.text == ''", "reject": "no"}));
    assert!(matches!(filter(settings).unwrap().apply(&long, &workers()), Verdict::Error(_)));
}

#[test]
fn a_filter_does_all_that_it_has_but_only_when_its_condition_holds() {
    let mut filter = filter(json!({
        "when": "request.prompt_tokens > 8000",
        "keep": "worker.in_flight < 9",
        "penalty_ms": "worker.labels.zone == 'eu' ? -200 : worker.gauge('waiting')",
        "model": "org/big-3.1",
        "set": {"/max_tokens": "512 / 2", "/user": "request.tenant", "/seed": "null", "/top_p": 0.9, "/no": "request.session"},
        "max_output_tokens": 100,
        "kind": "Room",
    }))
    .unwrap();
    let (short, untouched) = (request().with_prompt_tokens(10), workers());
    assert_eq!(filter.apply(&short, &untouched), Verdict::KeepAll);
    assert_eq!((short.effects(), short.reason(), untouched.penalty_ms()), Default::default());

    let (request, workers) = (request(), workers());
    assert_eq!(filter.apply(&request, &workers), Verdict::Keep(vec![true, true, false]));
    assert_eq!((workers.penalty_ms(), filter.kind()), (Some(vec![0.0, 200.0, 200.0]), Kind::Room));
    let effects = request.effects();
    assert_eq!(json!(effects.fields).to_string(), r#"{"/max_tokens":256,"/seed":null,"/top_p":0.9,"/user":"acme"}"#);
    assert_eq!((effects.model.as_deref(), effects.output_cap), (Some("org/big-3.1"), Some(100.0)));
    assert!(request.reason().unwrap().starts_with("when: request.prompt_tokens > 8000\nkeep: worker.in_flight < 9\n"));
}

#[test]
fn a_limit_counts_by_its_key_and_is_none_where_the_key_or_the_amount_is_absent() {
    let limit = "data.tenants[request.tenant].limit";
    let mut filter = filter(json!({"key": "request.body.user", "requests_per_minute": limit, "data": data()})).unwrap();
    let (counter, key) = ("cel.requests_per_minute", "default/test\n\"ann\"");
    let last = request().with_counter(counter, key, 4);
    assert_eq!(filter.apply(&last, &workers()), Verdict::KeepAll);
    assert_eq!(last.effects().charges, [((counter.into(), key.into(), 60_000), Charge::Fixed(1.0))].into());

    let past = request().with_counter(counter, key, 5);
    assert!(matches!(filter.apply(&past, &workers()), Verdict::Reject { status: 429, retry_after_ms: Some(_), .. }));
    for unlimited in [past.clone().with_body("{}"), past.with_tenant("other", 1)] {
        assert_eq!(filter.apply(&unlimited, &workers()), Verdict::KeepAll);
        assert!(unlimited.effects().charges.is_empty());
    }
}

#[test]
fn the_policy_takes_the_least_cost_and_an_absent_one_last() {
    let policy = |cost: &str| configure::<CelPolicy>(&json!({"cost": cost}).to_string()).unwrap();
    assert_eq!(routed(&mut policy("worker.in_flight * 1000 - worker.cached_tokens"), &request(), &workers()), 0);
    assert_eq!(routed(&mut policy("worker.gauge('waiting')"), &request(), &workers()), 2);
    assert_always_routes(&mut policy("worker.gauge('running') / worker.weight"));
}

/// An expression, and its value by the manual's rules.
fn random_number(rng: &mut fastrand::Rng, depth: u32) -> (String, Option<f64>) {
    let leaves = [("3", Some(3.0)), ("request.body.temperature", Some(0.5)), ("size(data.banned)", Some(2.0))];
    if depth == 0 {
        let (source, value) =
            leaves.into_iter().chain([("request.max_output_tokens", None)]).nth(rng.usize(..4)).unwrap();
        return (source.to_owned(), value);
    }
    let [(a, x), (b, y), (c, z)] = [(); 3].map(|()| {
        let below = rng.u32(..depth);
        random_number(rng, below)
    });
    match rng.u8(..6) {
        0 => (format!("({a} - {b})"), x.zip(y).map(|(x, y)| x - y)),
        1 => (format!("max({a}, {b})"), x.into_iter().chain(y).reduce(f64::max)),
        2 => (format!("({a}).orValue({b})"), x.or(y)),
        3 => (format!("({a} < {b} ? {c} : 1)"), if x.zip(y).is_some_and(|(x, y)| x < y) { z } else { Some(1.0) }),
        4 => (format!("({a} != {b} ? 1 : {c})"), if x.is_some() && x == y { z } else { Some(1.0) }),
        _ => (format!("[{a}].map(v, v * {b})[0]"), x.zip(y).map(|(x, y)| x * y)),
    }
}

#[test]
fn any_expression_follows_the_rules_for_numbers_and_absence_and_any_damage_is_an_error_at_worst() {
    let mut rng = fastrand::Rng::with_seed(1);
    let value = |source: &str| values(source).map(|values| values[0].as_f64());
    for _ in 0..200 {
        let (mut source, expected) = random_number(&mut rng, 3);
        assert_eq!(value(&source), Ok(expected), "{source}");
        source.insert(rng.usize(..source.len()), rng.choice("é.[(\"'?-, ".chars().collect::<Vec<_>>()).unwrap());
        assert!(value(&source).err().is_none_or(|refusal| refusal.starts_with("`it`")), "{source}");
    }
}

#[test]
fn the_fast_path_gives_what_the_interpreter_does_for_each_operator_and_any_operands() {
    let members = ["user", "n", "temperature", "stop", "id", "messages"].map(|name| format!("request.body.{name}"));
    let others = ["2", "(0 / 0)", "true", "'ann'", "data.ids", "data.banned", "worker.labels.zone", "worker.in_flight"];
    let operands = Vec::from_iter(members.iter().map(String::as_str).chain(others));
    let (mut rng, mut answered) = (fastrand::Rng::with_seed(2), 0);
    for operator in ["&&", "||", "==", "!=", "in", "<", "<=", ">", ">=", "+", "-", "*", "/", "? 1 :"].repeat(100) {
        let [left, right] = [(); 2].map(|()| rng.choice(&operands).unwrap());
        answered += usize::from(values(&format!("{left} {operator} {right}")).is_ok());
    }
    assert!(answered > 400, "{answered}");
}
