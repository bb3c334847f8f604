//! The steps that use WASI: preview 1 as a C library would, and 0.2 for sockets, which preview 1 cannot open.

use serde_json::json;

use self::wasi::sockets::network::IpAddressFamily::Ipv4;
use self::wasi::sockets::{tcp_create_socket, udp_create_socket};
use crate::Step;

wit_bindgen::generate!({ path: "sockets.wit", world: "sockets", generate_all });

#[link(wasm_import_module = "wasi_snapshot_preview1")]
unsafe extern "C" {
    fn fd_write(fd: u32, buffers: *const [usize; 2], count: usize, written: *mut usize) -> u32;
    fn fd_read(fd: u32, buffers: *const [usize; 2], count: usize, read: *mut usize) -> u32;
    fn fd_prestat_get(fd: u32, folder: *mut [u32; 2]) -> u32;
    fn poll_oneoff(subscriptions: *const [u64; 6], events: *mut [u64; 4], count: usize, ready: *mut usize) -> u32;
    fn environ_sizes_get(count: *mut usize, bytes: *mut usize) -> u32;
    fn args_sizes_get(count: *mut usize, bytes: *mut usize) -> u32;
    fn proc_exit(code: u32) -> !;
}

fn print(fd: u32, text: &str) {
    let line = format!("{text}\n");
    let mut rest = line.as_bytes();
    while !rest.is_empty() {
        let mut written = 0;
        assert_eq!(unsafe { fd_write(fd, &[rest.as_ptr() as usize, rest.len()], 1, &mut written) }, 0);
        rest = &rest[written..];
    }
}

fn sleep(seconds: u64) {
    const MONOTONIC: u64 = 1;
    let timer = [0, 0, MONOTONIC, seconds * 1_000_000_000, 0, 0];
    assert_eq!(unsafe { poll_oneoff(&timer, &mut [0; 4], 1, &mut 0) }, 0);
}

/// What there is of the world outside. Files can be reached only through a folder that is open already.
fn surroundings() -> String {
    let (mut variables, mut arguments, mut input, mut buffer) = (usize::MAX, usize::MAX, 0, [0_u8; 16]);
    unsafe {
        environ_sizes_get(&mut variables, &mut 0);
        args_sizes_get(&mut arguments, &mut 0);
        fd_read(0, &[buffer.as_mut_ptr() as usize, buffer.len()], 1, &mut input);
    }
    json!({
        "variables": variables,
        "arguments": arguments,
        "input": input,
        "folders": (3..16).filter(|&fd| unsafe { fd_prestat_get(fd, &mut [0; 2]) } == 0).count(),
        "tcp": tcp_create_socket::create_tcp_socket(Ipv4).is_ok(),
        "udp": udp_create_socket::create_udp_socket(Ipv4).is_ok(),
    })
    .to_string()
}

pub fn act(step: &Step, text: &mut String) {
    match step.0[0] {
        "print" => (0..step.number(1)).for_each(|_: u32| print(1, text)),
        "complain" => print(2, text),
        "sleep" => sleep(step.number(1)),
        "exit" => unsafe { proc_exit(1) },
        "explore" => *text = surroundings(),
        unknown => panic!("there is no step {unknown}"),
    }
}
