//! Prefill and decode on separate workers, against stubs that are strict about each engine's protocol.

mod engines;
mod failures;
mod policies;
mod sglang;
mod vllm;

use http::Method;

use crate::support::{Gateway, MODEL, Reply, Stub};
use engines::Engine;

const ENGINES: [Engine; 2] = [Engine::Vllm, Engine::Sglang];

struct Pools {
    gateway: Gateway,
    prefill: Vec<Stub>,
    decode: Vec<Stub>,
}

impl Pools {
    /// `size` strict stubs in each pool.
    async fn start(engine: Engine, size: usize, flags: &[&str]) -> Self {
        let (mut prefill, mut decode) = (Vec::new(), Vec::new());
        for _ in 0..size {
            prefill.push(Stub::start(MODEL).await);
            decode.push(Stub::start(MODEL).await);
        }
        let own = engine.play(&prefill, &decode);
        let gateway = Gateway::start(&[own.iter().map(String::as_str).collect(), flags.to_vec()].concat()).await;
        gateway.all_healthy().await;
        Self { gateway, prefill, decode }
    }

    async fn post_text(&self, path: &str, body: &str) -> Reply {
        Reply::of(self.gateway.request(Method::POST, path).body(body.to_owned())).await
    }

    /// The last bodies that the first worker of each pool got.
    fn last_bodies(&self) -> [String; 2] {
        [&self.prefill, &self.decode].map(|pool| String::from_utf8(pool[0].posts().pop().unwrap().body).unwrap())
    }
}
