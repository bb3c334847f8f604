//! An outside program that serves on loopback, and ends with the test.

use std::process::{Child, Command, Stdio};

use tokio::net::TcpStream;

use super::eventually;

pub fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; .ci/run installs what it names"))
}

pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub struct Server(Child);

impl Server {
    /// Returns once the port is open.
    pub async fn start(command: &mut Command, port: u16) -> Self {
        let mut server =
            Self(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        eventually("the server listens", async || {
            assert!(server.0.try_wait().unwrap().is_none(), "{command:?} exited");
            TcpStream::connect(("127.0.0.1", port)).await.is_ok()
        })
        .await;
        server
    }

    pub fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
