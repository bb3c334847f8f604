//! A worker that a test scripts. It speaks HTTP over a bare socket, so it can misbehave in any way.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use futures_util::future::BoxFuture;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Notify;
use tokio::task::{JoinHandle, JoinSet};

type Handler = Arc<dyn Fn(Call) -> BoxFuture<'static, Call> + Send + Sync>;

/// A request as the stub saw it.
#[derive(Clone, Debug, Default)]
pub struct Seen {
    pub method: String,
    pub target: String,
    headers: HashMap<String, String>,
    pub body: Vec<u8>,
    /// How many requests its connection had carried before.
    pub reuses: usize,
}

impl Seen {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

/// A request, with the means to answer it. Write errors are ignored: the gateway may hang up at will.
pub struct Call {
    pub seen: Seen,
    pub port: u16,
    socket: BufReader<TcpStream>,
    open: bool,
}

impl Call {
    pub async fn write(&mut self, bytes: impl AsRef<[u8]>) {
        _ = self.socket.write_all(bytes.as_ref()).await;
    }

    pub async fn reply(mut self, status: u16, body: &Value) -> Self {
        let body = body.to_string();
        let head = format!("HTTP/1.1 {status} X\r\ncontent-type: application/json\r\ncontent-length: {}", body.len());
        self.write(format!("{head}\r\n\r\n{body}")).await;
        self
    }

    /// The usual answer, which names the stub.
    pub async fn complete(self) -> Self {
        let body = json!({"choices": [{"message": {"content": "ok"}}], "served_by": self.port});
        self.reply(200, &body).await
    }

    pub async fn start_stream(&mut self) {
        self.write("HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n").await;
    }

    /// An empty chunk ends the stream.
    pub async fn chunk(&mut self, data: &str) {
        self.write(format!("{:x}\r\n{data}\r\n", data.len())).await;
    }

    pub async fn token(&mut self, text: &str) {
        self.chunk(&format!("data: {}\n\n", json!({"choices": [{"delta": {"content": text}}]}))).await;
    }

    pub async fn end_stream(mut self) -> Self {
        self.chunk("data: [DONE]\n\n").await;
        self.chunk("").await;
        self
    }

    /// Returns when the gateway closes the connection.
    pub async fn abandoned(mut self) -> Self {
        _ = self.socket.read(&mut [0]).await;
        self.close()
    }

    /// Sends back all that comes, until the gateway closes the connection.
    pub async fn echo(mut self) -> Self {
        while let Ok(byte) = self.socket.read_u8().await {
            self.write([byte]).await;
        }
        self.close()
    }

    /// Closes with a reset.
    pub fn reset(self) -> Self {
        _ = socket2::SockRef::from(self.socket.get_ref()).set_linger(Some(std::time::Duration::ZERO));
        self.close()
    }

    pub fn close(self) -> Self {
        Self { open: false, ..self }
    }

    async fn read(&mut self) -> Option<()> {
        let mut lines = Vec::new();
        while lines.last().is_none_or(|line: &String| !line.is_empty()) {
            let mut line = Vec::new();
            self.socket.read_until(b'\n', &mut line).await.ok().filter(|&read| read > 0)?;
            lines.push(String::from_utf8_lossy(&line).trim_end().to_owned());
        }
        let fields = lines[1..].iter().filter_map(|line| line.split_once(':'));
        let headers: HashMap<_, _> =
            fields.map(|(name, value)| (name.to_lowercase(), value.trim().to_owned())).collect();
        let mut body = vec![0; headers.get("content-length").map_or(Some(0), |length| length.parse().ok())?];
        self.socket.read_exact(&mut body).await.ok()?;
        let mut has_chunks = headers.contains_key("transfer-encoding");
        while has_chunks {
            let mut size = String::new();
            self.socket.read_line(&mut size).await.ok()?;
            let mut chunk = vec![0; usize::from_str_radix(size.trim(), 16).ok()? + "\r\n".len()];
            self.socket.read_exact(&mut chunk).await.ok()?;
            body.extend(chunk.strip_suffix(b"\r\n")?);
            has_chunks = chunk != b"\r\n";
        }
        let mut first = lines[0].split(' ').map(str::to_owned);
        let reuses = self.seen.reuses + usize::from(!self.seen.method.is_empty());
        self.seen = Seen { method: first.next()?, target: first.next()?, headers, body, reuses };
        Some(())
    }
}

struct Script {
    on_post: Handler,
    on_get: Option<Handler>,
    on_upgrade: Option<Handler>,
    pages: HashMap<String, (u16, Value)>,
    seen: Vec<Seen>,
}

pub struct Stub {
    pub port: u16,
    script: Arc<Mutex<Script>>,
    server: Mutex<Option<JoinHandle<()>>>,
    closing: Arc<Notify>,
    /// Bound but never listening. It keeps the port from other tests while the stub is stopped.
    _reservation: TcpSocket,
}

fn bound(port: u16) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    // Asked for only once a port is chosen, so that the kernel never picks one that another stub has.
    socket.set_reuseport(port != 0).unwrap();
    socket.bind(([127, 0, 0, 1], port).into()).unwrap();
    socket.set_reuseport(true).unwrap();
    socket
}

fn boxed<F: Future<Output = Call> + Send + 'static>(handler: impl Fn(Call) -> F + Send + Sync + 'static) -> Handler {
    Arc::new(move |call| Box::pin(handler(call)))
}

impl Stub {
    /// It answers probes as vLLM does, and every POST with [`Call::complete`].
    pub async fn start(model: &str) -> Self {
        let reservation = bound(0);
        let script = Script {
            on_post: boxed(Call::complete),
            on_get: None,
            on_upgrade: None,
            pages: HashMap::new(),
            seen: Vec::new(),
        };
        let (port, script) = (reservation.local_addr().unwrap().port(), Arc::new(Mutex::new(script)));
        let stub = Self { port, script, server: Mutex::default(), closing: Arc::default(), _reservation: reservation };
        stub.page("/health", 200, json!({}));
        stub.page("/v1/models", 200, json!({"data": [{"id": model, "owned_by": "vllm", "max_model_len": 4096}]}));
        stub.resume();
        stub
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// Sets the answer to a GET.
    pub fn page(&self, path: &str, status: u16, body: Value) {
        self.script.lock().unwrap().pages.insert(path.to_owned(), (status, body));
    }

    /// Sets what answers every request but a GET.
    pub fn on_post<F: Future<Output = Call> + Send + 'static>(
        &self,
        handler: impl Fn(Call) -> F + Send + Sync + 'static,
    ) {
        self.script.lock().unwrap().on_post = boxed(handler);
    }

    /// Answers every request but a GET with this status.
    pub fn fail_with(&self, status: u16) {
        self.on_post(move |call| async move { call.reply(status, &json!({"error": {"code": "from_worker"}})).await });
    }

    /// Sets what answers every GET, in place of the pages.
    pub fn on_get<F: Future<Output = Call> + Send + 'static>(
        &self,
        handler: impl Fn(Call) -> F + Send + Sync + 'static,
    ) {
        self.script.lock().unwrap().on_get = Some(boxed(handler));
    }

    pub fn on_upgrade<F: Future<Output = Call> + Send + 'static>(
        &self,
        handler: impl Fn(Call) -> F + Send + Sync + 'static,
    ) {
        self.script.lock().unwrap().on_upgrade = Some(boxed(handler));
    }

    /// While set, GETs, and so probes, are never answered.
    pub fn stall_gets(&self, stall: bool) {
        self.script.lock().unwrap().on_get = stall.then(|| boxed(Call::abandoned));
    }

    /// Every request so far, probes included.
    pub fn seen(&self) -> Vec<Seen> {
        self.script.lock().unwrap().seen.clone()
    }

    pub fn posts(&self) -> Vec<Seen> {
        self.script.lock().unwrap().seen.iter().filter(|seen| seen.method != "GET").cloned().collect()
    }

    /// Closes the port and every connection, as a killed process does.
    pub async fn stop(&self) {
        let server = self.server.lock().unwrap().take();
        if let Some(server) = server {
            server.abort();
            _ = server.await;
        }
    }

    /// Its connections stay open.
    pub fn close_port(&self) {
        self.closing.notify_one();
    }

    /// Listens again, on the same port.
    pub fn resume(&self) {
        let start = || {
            tokio::spawn(serve(
                bound(self.port).listen(4096).unwrap(),
                self.port,
                self.script.clone(),
                self.closing.clone(),
            ))
        };
        self.server.lock().unwrap().get_or_insert_with(start);
    }
}

async fn serve(listener: TcpListener, port: u16, script: Arc<Mutex<Script>>, closing: Arc<Notify>) {
    let mut connections = JoinSet::new();
    while let Some(Ok((socket, _))) =
        tokio::select! { accepted = listener.accept() => Some(accepted), () = closing.notified() => None }
    {
        while connections.try_join_next().is_some() {}
        socket.set_nodelay(true).unwrap();
        let mut call = Call { seen: Seen::default(), port, socket: BufReader::new(socket), open: true };
        let script = script.clone();
        connections.spawn(async move {
            while call.open && call.read().await.is_some() {
                let (handler, (status, page)) = {
                    let mut script = script.lock().unwrap();
                    script.seen.push(call.seen.clone());
                    let handler = match &*call.seen.method {
                        "GET" if call.seen.header("upgrade").is_some() => script.on_upgrade.clone(),
                        "GET" => script.on_get.clone(),
                        _ => Some(script.on_post.clone()),
                    };
                    let page = script.pages.get(call.seen.target.split('?').next().unwrap_or_default()).cloned();
                    (handler, page.unwrap_or((404, json!({"detail": "Not Found"}))))
                };
                call = match handler {
                    Some(handler) => handler(call).await,
                    None => call.reply(status, &page).await,
                };
            }
        });
    }
    drop(listener);
    connections.join_all().await;
}
