//! Reads the command lines of vllm-router and SMG, so that a launch script works with this executable.
//!
//! Each of their flags is one of ours, is what happens anyway, gets one warning, or stops the start.

pub mod flags;

use std::path::Path;

use anyhow::ensure;
use clap::ArgMatches;
use pointsman_protocol::host::is_loopback;

use self::flags::{POLICIES, Verdict};
use super::layer::{self, Flag, Layer, Setting, uses};
use super::plan::TUNING;
use super::values::seconds_or_zero;

/// Adds to `ours` what the other routers' flags mean. All that cannot be honoured are refused in one error.
pub fn translate(matches: &ArgMatches, ours: &mut Layer, warnings: &mut Vec<String>) -> anyhow::Result<()> {
    let mut refusals = Vec::new();
    let mut client_timeout = None;
    for theirs in flags::all().filter(|theirs| !theirs.is_alias()) {
        let name = theirs.name;
        let Some(given) = uses(matches, name).pop() else { continue };
        match theirs.verdict {
            Verdict::Ignored(why) => warnings.push(format!("--{name} has no effect: {why}")),
            Verdict::Refused(_) if theirs.is_met_by(&given) => {}
            Verdict::Refused(instead) => refusals.push(format!("--{name} cannot be honoured: {instead}")),
            Verdict::ClientTimeout => match seconds_or_zero(&given[0].to_string_lossy()) {
                Ok(time) => {
                    let seconds = if time.is_zero() { f64::INFINITY } else { time.as_secs_f64() };
                    client_timeout = Some(seconds.max(client_timeout.unwrap_or_default()));
                }
                Err(cause) => refusals.push(format!("--{name}: {cause}")),
            },
            Verdict::Means(flag, value) => set_unless_given(ours, flag, value),
            Verdict::Alias(_) | Verdict::Always => {}
        }
    }
    ensure!(refusals.is_empty(), "{}", refusals.join("\nerror: "));

    if let Some(seconds) = client_timeout {
        set_unless_given(ours, "client-timeout-secs", &seconds.to_string());
    }
    // SMG has one switch for both engines, and the backend says which handoff it means.
    if uses(matches, "backend").concat().iter().any(|backend| backend.eq_ignore_ascii_case("vllm")) {
        for switch in ours.iter_mut().filter(|setting| setting.is("pd-disaggregation")) {
            switch.flag = Flag::named("vllm-pd-disaggregation").unwrap_or(switch.flag);
        }
    }
    Ok(())
}

fn set_unless_given(ours: &mut Layer, flag: &str, value: &str) {
    if layer::find(ours, flag).is_none() {
        ours.extend(Setting::new(flag, value));
    }
}

pub fn is_smg(program: &Path) -> bool {
    program.file_stem().is_some_and(|name| name.eq_ignore_ascii_case("smg"))
}

/// The other routers' defaults that a launch script relies on. Any source outranks them.
pub fn implied(program: &Path, given: &[Setting]) -> Layer {
    let mut implied = Layer::new();
    if is_smg(program) {
        implied.extend(Setting::new("host", "0.0.0.0"));
    }
    let mut tuning = TUNING.iter().filter(|tuning| tuning.policy == "cache_aware");
    if tuning.any(|tuning| layer::find(given, tuning.flag).is_some()) {
        implied.extend(Setting::new("policy", "cache_aware"));
    }
    implied
}

/// A warning for a gateway that stands in for SMG on a network. SMG's metrics are open there by default, and ours share the admin port.
pub fn metrics_warning(program: &Path, in_force: &[Setting]) -> Option<String> {
    let given = |flag| in_force.iter().rfind(|setting| setting.is(flag));
    let is_on_network = given("host").is_some_and(|host| !is_loopback(host.text()));
    (is_smg(program) && is_on_network && given("admin-host").is_none()).then(|| {
        "the metrics are served only on 127.0.0.1; for Prometheus to reach them, give --prometheus-host 0.0.0.0"
            .to_owned()
    })
}

/// A warning for a policy that a built-in only stands in for.
pub fn stand_in_warning(flag: &str, typed: &str) -> Option<String> {
    let theirs = POLICIES.iter().find(|theirs| theirs.name == typed)?;
    Some(format!("--{flag} {typed} runs {}: {}", theirs.stand_in?, theirs.note))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_under_the_name_smg_is_the_public_port_open_to_the_network_by_default() {
        let host = |program| implied(Path::new(program), &[]).pop().map(|setting| setting.text().to_owned());
        assert_eq!(["/bin/smg", "vllm-router", "pointsman"].map(host), [Some("0.0.0.0".to_owned()), None, None]);
    }

    #[test]
    fn smgs_stand_in_says_when_its_metrics_cannot_be_scraped() {
        let warns = |flags: &[(&str, &str)]| {
            let given: Layer = flags.iter().filter_map(|(flag, value)| Setting::new(flag, value)).collect();
            metrics_warning(Path::new("smg"), &given).is_some()
        };
        assert!(warns(&[("host", "0.0.0.0")]));
        assert!(!warns(&[("host", "localhost")]) && !warns(&[("host", "0.0.0.0"), ("admin-host", "127.0.0.1")]));
    }
}
