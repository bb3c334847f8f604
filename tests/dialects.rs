//! Engines as they really are. The stubs follow the sources of SGLang 0.5.16 to 1.0.1 and vLLM 0.36.

mod conditions;
mod doors;
mod names;
mod routes;
mod usage;

use serde_json::{Value, json};

use crate::support::{Gateway, MODEL, Stub, eventually};

/// SGLang lists its adapters beside its model, with the model as their parent.
fn list_as_sglang(stub: &Stub, model: &str, adapters: &[&str]) {
    let base = json!({"id": model, "owned_by": "sglang", "root": model, "parent": null});
    let adapters =
        adapters.iter().map(|name| json!({"id": name, "owned_by": "sglang", "root": "/lora", "parent": model}));
    stub.page("/v1/models", 200, json!({"data": Vec::from_iter([base].into_iter().chain(adapters))}));
}

/// With these settings in its server info.
pub async fn sglang_with(info: Value) -> Stub {
    let stub = sglang(&[]).await;
    let mut all = json!({"version": "1.0.1", "model_path": MODEL, "served_model_name": MODEL});
    all.as_object_mut().unwrap().extend(info.as_object().cloned().unwrap());
    stub.page("/server_info", 200, all);
    stub
}

pub async fn llamacpp() -> Stub {
    let stub = Stub::start(MODEL).await;
    stub.page("/v1/models", 200, json!({"data": [{"id": MODEL, "owned_by": "llamacpp"}]}));
    stub
}

async fn sglang(adapters: &[&str]) -> Stub {
    let stub = Stub::start(MODEL).await;
    list_as_sglang(&stub, MODEL, adapters);
    stub
}

impl Gateway {
    async fn worker_shows(&self, stub: &Stub, key: &str, value: impl Into<Value>) {
        let (line, value) = (format!("GET /workers/{}", stub.url()), value.into());
        eventually(&format!("the worker's {key} is {value}"), async || self.manage(&line).await.json()[key] == value)
            .await;
    }
}
