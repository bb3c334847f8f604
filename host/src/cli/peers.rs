//! Reads the command lines of vllm-router and SMG, so that a launch script works with this executable.
//!
//! Each of their flags is one of ours, is what happens anyway, gets one warning, or stops the start.

mod table;

use std::ffi::OsString;
use std::path::Path;

use anyhow::ensure;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

use super::layer::{Flag, Layer, Setting, uses};
use super::plan::TUNING;
use super::values::seconds_or_zero;
use table::{POLICIES, TABLE, Verdict};

/// One flag of the table.
struct Peer {
    name: &'static str,
    /// What follows its `=`, if it takes values.
    values: Option<&'static str>,
    verdict: &'static Verdict,
}

fn peers() -> impl Iterator<Item = Peer> {
    TABLE.iter().flat_map(|(flags, verdict)| {
        flags.split_whitespace().map(move |flag| {
            let (name, values) = flag.split_once('=').map_or((flag, None), |(name, values)| (name, Some(values)));
            Peer { name, values, verdict }
        })
    })
}

impl Peer {
    fn arg(&self) -> Arg {
        let arg = Arg::new(self.name).long(self.name).hide(true);
        let Some(values) = self.values else { return arg.action(ArgAction::SetTrue) };
        let arg = arg.value_parser(value_parser!(OsString)).value_name("VALUE").allow_negative_numbers(true);
        if values.starts_with('*') { arg.num_args(0..) } else { arg }
    }

    /// Whether it asks for what happens anyway, as an empty list does.
    fn is_met_by(&self, given: &[OsString]) -> bool {
        let Some(fine) = self.values else { return false };
        let is_fine = |given: &OsString| {
            let given = given.to_string_lossy();
            let same_number = |fine: &str| fine.parse::<f64>().is_ok_and(|fine| given.parse() == Ok(fine));
            fine.trim_start_matches('*').split('|').any(|fine| fine.eq_ignore_ascii_case(&given) || same_number(fine))
        };
        given.iter().all(is_fine)
    }
}

pub fn add_aliases(command: Command) -> Command {
    peers().fold(command, |command, peer| match peer.verdict {
        Verdict::Alias(ours) => command.mut_arg(ours.replace('-', "_"), |arg| arg.alias(peer.name)),
        _ => command,
    })
}

pub fn add_flags(command: Command) -> Command {
    command.args(peers().filter(|peer| !matches!(peer.verdict, Verdict::Alias(_))).map(|peer| peer.arg()))
}

/// Adds to `ours` what the peers' flags mean. All that cannot be honoured are refused in one error.
pub fn translate(matches: &ArgMatches, ours: &mut Layer, warnings: &mut Vec<String>) -> anyhow::Result<()> {
    let (mut refusals, mut client_timeout) = (Vec::new(), None);
    for peer in peers().filter(|peer| !matches!(peer.verdict, Verdict::Alias(_))) {
        let (name, Some(given)) = (peer.name, uses(matches, peer.name).pop()) else { continue };
        match peer.verdict {
            Verdict::Ignored(why) => warnings.push(format!("--{name} has no effect: {why}")),
            Verdict::Refused(_) if peer.is_met_by(&given) => {}
            Verdict::Refused(instead) => refusals.push(format!("--{name} cannot be honoured: {instead}")),
            Verdict::ClientTimeout => match seconds_or_zero(&given[0].to_string_lossy()) {
                Ok(time) => {
                    let seconds = if time.is_zero() { f64::INFINITY } else { time.as_secs_f64() };
                    client_timeout = Some(seconds.max(client_timeout.unwrap_or_default()));
                }
                Err(cause) => refusals.push(format!("--{name}: {cause}")),
            },
            Verdict::Alias(_) | Verdict::Always => {}
        }
    }
    ensure!(refusals.is_empty(), "{}", refusals.join("\nerror: "));

    if let Some(seconds) = client_timeout.filter(|_| !ours.iter().any(|setting| setting.is("client-timeout-secs"))) {
        ours.extend(Setting::new("client-timeout-secs", &seconds.to_string()));
    }
    // SMG has one switch for both engines, and the backend says which handoff it means.
    if uses(matches, "backend").concat().iter().any(|backend| backend.eq_ignore_ascii_case("vllm")) {
        for switch in ours.iter_mut().filter(|setting| setting.is("pd-disaggregation")) {
            switch.flag = Flag::named("vllm-pd-disaggregation").unwrap_or(switch.flag);
        }
    }
    Ok(())
}

/// The peers' defaults that a launch script relies on. Any source outranks them.
pub fn implied(program: &Path, given: &[Setting]) -> Layer {
    let is_smg = program.file_name().is_some_and(|name| name == "smg");
    let mut tuning = TUNING.iter().filter(|(_, policy, _)| *policy == "cache_aware");
    let tunes_their_default = tuning.any(|(flag, ..)| given.iter().any(|setting| setting.is(flag)));
    let implied = [(is_smg, "host", "0.0.0.0"), (tunes_their_default, "policy", "cache_aware")];
    implied.into_iter().filter(|(holds, ..)| *holds).filter_map(|(_, flag, value)| Setting::new(flag, value)).collect()
}

/// For a policy that only a peer has: the built-in that stands in for it, or why none can.
pub fn policy(name: &str) -> Option<Result<&'static str, &'static str>> {
    let name = name.trim().to_lowercase().replace('-', "_");
    POLICIES.iter().find(|(theirs, ..)| *theirs == name).map(|&(_, ours, note)| ours.ok_or(note))
}

/// A warning for a policy that a built-in only stands in for.
pub fn remark(setting: &Setting) -> Option<String> {
    let (name, value) = (setting.flag.name(), setting.text());
    let (theirs, ours, note) = POLICIES.iter().find(|(theirs, ..)| name.ends_with("policy") && *theirs == value)?;
    Some(format!("--{name} {theirs} runs {}: {note}", (*ours)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_under_the_name_smg_is_the_public_port_open_to_the_network_by_default() {
        let host = |program| implied(Path::new(program), &[]).pop().map(|setting| setting.text().to_owned());
        assert_eq!(["/bin/smg", "vllm-router", "pointsman"].map(host), [Some("0.0.0.0".to_owned()), None, None]);
    }
}
