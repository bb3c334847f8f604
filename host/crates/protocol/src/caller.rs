//! The headers in which a request says who sends it. A gateway that has keys takes them out before any rule runs.

use http::header::{AUTHORIZATION, HeaderName};

pub const API_KEY_HEADER: HeaderName = HeaderName::from_static("x-api-key");
pub static KEY_HEADERS: [HeaderName; 2] = [AUTHORIZATION, API_KEY_HEADER];
pub static TENANT_HEADERS: [HeaderName; 2] =
    [HeaderName::from_static("x-tenant-id"), HeaderName::from_static("x-smg-tenant-id")];
pub static PRIORITY_HEADERS: [HeaderName; 2] =
    [HeaderName::from_static("x-priority"), HeaderName::from_static("x-smg-priority")];

/// Whether `name`, in any letter case, is one of these headers.
pub fn is_header(name: &str) -> bool {
    let mut all = KEY_HEADERS.iter().chain(&TENANT_HEADERS).chain(&PRIORITY_HEADERS);
    all.any(|header| header.as_str().eq_ignore_ascii_case(name))
}
