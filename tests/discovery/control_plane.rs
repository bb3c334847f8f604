//! A real API server and etcd, on loopback, that end with the test. There are no nodes and no controllers.

use std::io::Write;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::write_kubeconfig;
use crate::support::eventually;

fn program(name: &str) -> Command {
    let folder = std::env::var("POINTSMAN_TEST_KUBERNETES_BIN");
    let folder = folder.expect("POINTSMAN_TEST_KUBERNETES_BIN is not set; .ci/run installs what it names");
    let mut command = Command::new(Path::new(&folder).join(name));
    // So that no setting of this machine leads anywhere else.
    command.env_clear();
    command
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub struct ControlPlane {
    api_server: Option<Server>,
    _etcd: Server,
    etcd_port: u16,
    port: u16,
    folder: TempDir,
}

fn spawn(name: &str, arguments: &str, folder: &Path) -> Server {
    let log = std::fs::File::create(folder.join(format!("{name}.log"))).unwrap();
    let mut command = program(name);
    command.args(arguments.split_whitespace()).current_dir(folder);
    Server(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).spawn().unwrap())
}

impl ControlPlane {
    pub async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let [port, etcd_port, peer_port] = [(); 3]
            .map(|()| TcpListener::bind("127.0.0.1:0").unwrap())
            .map(|listener| listener.local_addr().unwrap().port());
        let tls = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let token = format!("{:032x}", fastrand::u128(..));
        for (name, text) in [
            ("tls.crt", tls.cert.pem()),
            ("tls.key", tls.signing_key.serialize_pem()),
            ("tokens.csv", format!("{token},admin,admin,system:masters\n")),
        ] {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        let (clients, peers) = (format!("http://127.0.0.1:{etcd_port}"), format!("http://127.0.0.1:{peer_port}"));
        let arguments = format!(
            "--data-dir etcd --listen-client-urls {clients} --advertise-client-urls {clients} \
             --listen-peer-urls {peers} --initial-advertise-peer-urls {peers} --initial-cluster default={peers}"
        );
        let mut plane =
            Self { api_server: None, _etcd: spawn("etcd", &arguments, folder.path()), etcd_port, port, folder };
        plane.kubeconfig("admin", &token);
        plane.start_api_server().await;
        plane
    }

    pub async fn start_api_server(&mut self) {
        // An advertised address on loopback is accepted only if it is not published as an endpoint.
        let arguments = format!(
            "--bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none --secure-port {} \
             --etcd-servers http://127.0.0.1:{} --tls-cert-file tls.crt --tls-private-key-file tls.key \
             --authorization-mode RBAC --token-auth-file tokens.csv --service-cluster-ip-range 10.96.0.0/24 \
             --service-account-issuer test --service-account-key-file tls.crt \
             --service-account-signing-key-file tls.key",
            self.port, self.etcd_port
        );
        let mut server = spawn("kube-apiserver", &arguments, self.folder.path());
        eventually("the API server is ready", async || {
            let log = || std::fs::read_to_string(self.folder.path().join("kube-apiserver.log")).unwrap();
            assert!(server.0.try_wait().unwrap().is_none(), "the API server exited: {}", log());
            self.try_kubectl(&["get", "--raw", "/readyz"], &Value::Null).await.is_ok()
        })
        .await;
        self.api_server = Some(server);
    }

    pub fn kill_api_server(&mut self) {
        self.api_server = None;
    }

    pub fn kubeconfig(&self, name: &str, token: &str) -> PathBuf {
        let (server, path) = (format!("https://127.0.0.1:{}", self.port), self.folder.path().join(name));
        write_kubeconfig(&path, json!({"server": server, "certificate-authority": "tls.crt"}), token);
        path
    }

    /// As the administrator, in the namespace `llm`, with `input` as standard input. A warning is an error.
    pub async fn try_kubectl(&self, arguments: &[&str], input: &Value) -> Result<String, String> {
        let mut command = program("kubectl");
        command.current_dir(self.folder.path()).env("HOME", self.folder.path());
        command.args(["--kubeconfig=admin", "--namespace=llm", "--warnings-as-errors", "--request-timeout=30s"]);
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let (mut child, input) = (command.spawn().unwrap(), input.to_string());
        let output = tokio::task::spawn_blocking(move || {
            _ = child.stdin.take().unwrap().write_all(input.as_bytes());
            child.wait_with_output().unwrap()
        });
        let output = output.await.unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        if output.status.success() { Ok(out) } else { Err(out + &err) }
    }

    pub async fn kubectl(&self, line: &str, input: &Value) -> String {
        let ran = self.try_kubectl(&line.split(' ').collect::<Vec<_>>(), input).await;
        ran.unwrap_or_else(|output| panic!("kubectl {line}: {output}"))
    }

    pub async fn get(&self, object: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {object} -o json"), &Value::Null).await).unwrap()
    }
}
