//! `pointsman tune`: searches the settings of a policy or its filters, and says what to give the gateway.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use indicatif::{ProgressBar, ProgressStyle};
use pointsman_core::policy::{Deployment, Kind, Origin, Scope};
use pointsman_protocol::text::{counted, printable};
use pointsman_sim::Routing;
use pointsman_sim::compare::Contender;
use pointsman_sim::compare::Questions;
use pointsman_sim::tune::{TunedSetting, Tuning, Vary, tune};
use serde_json::{Map, Value, json};

use super::simulate::scenario::{Scenario, ScenarioArgs};
use super::simulate::{RUNS, outputs};
use crate::app::logging;
use crate::config::settings::Given;

const TRIALS_PER_SETTING: usize = 24;
const MAX_SETTINGS: usize = 32;

#[derive(Args)]
pub struct TuneArgs {
    /// A setting to search, as KEY=LOW..HIGH or KEY=A,B,C; a filter's is FILTER.KEY, and a member of one KEY.MEMBER; repeatable
    #[arg(long, required = true, num_args = 1.., value_name = "KEY=LOW..HIGH")]
    vary: Vec<Vary>,
    /// How many simulations the search may run [default: 24, and 24 more for each setting]
    #[arg(long, value_parser = value_parser!(u32).range(1..=100_000), value_name = "N")]
    trials: Option<u32>,
    /// Write the results as JSON; with - or no file, in place of the text
    #[arg(long, num_args = 0..=1, default_missing_value = "-", value_name = "FILE")]
    json: Option<PathBuf>,
    #[command(flatten)]
    scenario: ScenarioArgs,
}

pub fn run(args: TuneArgs) -> Result<()> {
    let _log = logging::start_lossless(&args.scenario.log);
    outputs::check(&Vec::from_iter(&args.json), &args.scenario)?;
    ensure!(args.scenario.lineup.0.len() <= 1, "give one --policy to tune");
    ensure!(args.vary.len() <= MAX_SETTINGS, "at most {MAX_SETTINGS} settings can be searched at once");
    let Scenario { rows, traffic, setup, contenders, questions, .. } = args.scenario.load(false)?;
    let Contender { label, routing } = &contenders[0];
    let varied: Vec<_> =
        args.vary.iter().map(|vary| TunedSetting::new(vary.clone(), routing)).collect::<Result<_>>()?;
    let trials = args.trials.map_or(TRIALS_PER_SETTING * (varied.len() + 1), |trials| trials as usize);

    let style = ProgressStyle::with_template("tuning {wide_bar} {pos} of {len}, {eta} left")?;
    let progress = ProgressBar::new(trials as u64).with_style(style);
    let questions = Questions { runs: RUNS, ..questions };
    let tuning = tune(&setup, &rows, routing, &varied, &questions, trials, &|| progress.inc(1));
    progress.finish_and_clear();
    let tuning = tuning?;
    let is_better = tuning.is_better();
    let Tuning { values, tuned, split: [first, rest], validation } = tuning;

    let settings: Map<_, _> = varied.iter().map(|setting| setting.key().to_owned()).zip(values).collect();
    let flags = is_better.then(|| flags(&tuned));
    let toml = is_better.then(|| toml(&tuned)).transpose()?;
    if !args.json.as_deref().is_some_and(outputs::is_stdout) {
        let answer = match flags.as_ref().zip(toml.as_ref()) {
            Some((flags, toml)) => {
                let in_files = long_settings_advice(&tuned, &settings);
                format!("Use these flags:\n\n    {flags}\n\n{in_files}Or in the config file:\n\n{toml}")
            }
            None => "No clear gain was found, so keep the settings that you have.\n".to_owned(),
        };
        let caveats = traffic.caveats.iter().map(|caveat| format!("Note: {caveat}"));
        let warnings = validation.policies.iter().flat_map(|result| result.warnings()).chain(caveats);
        let text = format!(
            "{answer}\nTuned {label} on the first {first} requests of {}, in {}. On the other {rest}:\n{}\n\n{}{}",
            traffic.source,
            counted(trials, "trial"),
            validation.ranking.verdict,
            validation.table(None),
            warnings.map(|warning| format!("\n{warning}\n")).collect::<String>()
        );
        outputs::write(Path::new("-"), |out| text.lines().try_for_each(|line| writeln!(out, "{}", printable(line))))?;
    }

    let validation = json!({"requests": rest, "baseline": validation.policies[0], "tuned": validation.policies[1], "ranking": validation.ranking});
    let report = json!({
        "policy": label, "settings": settings, "is_better": is_better, "flags": flags, "toml": toml, "trials": trials,
        "objective": questions.objective, "traffic": traffic, "setup": setup.steady(), "validation": validation,
    });
    if let Some(path) = &args.json {
        outputs::write(path, |out| writeln!(out, "{report:#}"))?;
    }
    Ok(())
}

fn long_settings_advice(tuned: &Routing, settings: &Map<String, Value>) -> String {
    let mut rules = filters(tuned).map(|(_, filter)| filter).chain([&*tuned.policy]);
    if rules.all(|rule| rule.settings.long().is_empty()) {
        return String::new();
    }
    format!("A name after @ stands for your own file. Put these values in it: {}\n\n", json!(settings))
}

fn source(deployment: &Deployment) -> String {
    match (&deployment.origin, deployment.program.source()) {
        (Origin::Builtin, pointsman_core::policy::Source::Builtin(name)) => name.to_string(),
        (origin, _) => origin.to_string(),
    }
}

fn filters(routing: &Routing) -> impl Iterator<Item = (&Scope, &Deployment)> {
    let rules = routing.others.iter().map(|(scope, rule)| (scope, &**rule));
    rules.filter(|(_, rule)| rule.program.kind() == Kind::Filter)
}

/// A long setting is left to a file of its name.
fn pasteable(deployment: &Deployment) -> Map<String, Value> {
    let mut settings = deployment.settings.shown().clone();
    settings.extend(deployment.settings.long().keys().map(|key| (key.clone(), format!("@{key}.json").into())));
    settings
}

/// A string goes without quotes, unless a flag would then read it as something else.
fn flag_value(value: &Value) -> String {
    match value.as_str() {
        Some(text) if Given::parse(text) == Given::in_config(value.clone(), Path::new("")) => text.to_owned(),
        _ => value.to_string(),
    }
}

fn flags(routing: &Routing) -> String {
    let mut words = Vec::new();
    for (scope, rule) in [(&Scope::Default, &*routing.policy)].into_iter().chain(filters(routing)) {
        let kind = rule.program.kind();
        words.extend(match scope {
            Scope::Model(model) => [format!("--model-{kind}"), format!("{model}={}", source(rule))],
            _ => [format!("--{kind}"), source(rule)],
        });
        for (key, value) in &pasteable(rule) {
            words.extend([format!("--{kind}-set"), format!("{key}={}", flag_value(value))]);
        }
    }
    words.into_iter().map(|word| shell_escape::unix::escape(word.into())).collect::<Vec<_>>().join(" ")
}

fn toml(routing: &Routing) -> Result<String> {
    let mut entries = vec![json!({"policy": source(&routing.policy), "settings": pasteable(&routing.policy)})];
    for (scope, filter) in filters(routing) {
        let model = if let Scope::Model(model) = scope { json!(model) } else { Value::Null };
        let at = entries.iter().position(|entry| entry["model"] == model).unwrap_or(entries.len());
        if at == entries.len() {
            entries.push(json!({"model": model}));
        }
        let mut all = entries[at]["filters"].as_array().cloned().unwrap_or_default();
        all.push(json!({"filter": source(filter), "name": filter.name, "settings": pasteable(filter)}));
        entries[at]["filters"] = all.into();
    }

    let mut tables = Vec::new();
    for entry in &entries {
        let mut table = "[[policies]]\n".to_owned();
        for (key, value) in entry.as_object().into_iter().flatten() {
            table += &format!("{key} = {}\n", toml::Value::try_from(value)?);
        }
        tables.push(table);
    }
    Ok(tables.join("\n"))
}
