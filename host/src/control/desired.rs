//! What should run, as a pure function of the configuration and the pushes.
//!
//! A push names the configurations that it was made over, and applies on the replicas that still have one of them. So a
//! changed flag wins on a replica that remembers nothing, while those with the old flag keep the push. A filter gives way
//! only to a change of the configured filter that it replaced. Any other stays, beside whatever is configured.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pointsman_core::policy::{Deployment, Kind, PolicySettings, Scope};

use super::record::{Action, Anchor, Place, Push, Record};
use super::spec::{Fingerprint, Spec};

/// A policy or a filter that the flags or the config file name.
#[derive(Clone, Debug, PartialEq)]
pub struct Configured {
    pub place: Place,
    pub spec: Arc<Spec>,
    pub fingerprint: Fingerprint,
    /// A fingerprint without the name, so it is equal for all rules with the same program and settings.
    pub content: Fingerprint,
    settings: PolicySettings,
}

impl Configured {
    pub fn new(place: Place, deployment: &Deployment) -> Self {
        let spec = Spec::of(deployment);
        let settings = deployment.settings.clone();
        let fingerprint = spec.fingerprint(&spec.name, &settings);
        let content = spec.fingerprint("", &settings);
        Self { place, spec, fingerprint, content, settings }
    }

    fn fingerprint_as(&self, name: &str) -> Fingerprint {
        if *self.spec.name == *name { self.fingerprint.clone() } else { self.spec.fingerprint(name, &self.settings) }
    }

    /// Whether this is the filter that the pushes of that place replace or remove.
    pub fn is_subject_of(&self, place: &Place) -> bool {
        let is_namesake = self.place.scope == place.scope && stem(&self.place) == stem(place);
        is_namesake && place.instead_of.as_ref().is_some_and(|old| *old == self.fingerprint_as(place.name()))
    }
}

/// A filter's name, without the number that it gets for being the second of that name.
fn stem(place: &Place) -> Option<&str> {
    let name = place.filter.as_deref()?;
    Some(name.rsplit_once('_').filter(|(_, count)| count.parse::<u16>().is_ok()).map_or(name, |(stem, _)| stem))
}

#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    Configured(&'a Configured),
    Pushed(&'a Push, &'a Arc<Spec>),
}

impl<'a> Source<'a> {
    fn of(push: &'a Push) -> Option<Self> {
        push.spec().map(|spec| Self::Pushed(push, spec))
    }

    pub fn place(self) -> &'a Place {
        match self {
            Self::Configured(configured) => &configured.place,
            Self::Pushed(push, _) => &push.place,
        }
    }

    pub fn spec(self) -> &'a Arc<Spec> {
        match self {
            Self::Configured(configured) => &configured.spec,
            Self::Pushed(_, spec) => spec,
        }
    }

    pub fn push(self) -> Option<&'a Push> {
        if let Self::Pushed(push, _) = self { Some(push) } else { None }
    }
}

#[derive(Debug)]
pub struct DesiredFilter<'a> {
    /// Unique within the scope: a second filter of one name is called `NAME_2`.
    pub name: String,
    pub source: Source<'a>,
}

impl DesiredFilter<'_> {
    /// The ways for a push to go before this filter. A filter that replaces a configured one is known by that one's
    /// name too, for after a rollback.
    pub fn anchors(&self) -> impl Iterator<Item = Anchor> + use<> {
        let push = self.source.push();
        let is_configured = push.is_none_or(|push| push.place.instead_of.is_some());
        let placed = push.map(|push| Anchor::Placed(push.position.since));
        let named = is_configured.then(|| Anchor::Configured(self.name.clone()));
        [placed, named].into_iter().flatten()
    }
}

#[derive(Debug, Default)]
pub struct Desired<'a> {
    /// Each scope's policy, and then those that rollbacks would reach.
    pub policies: BTreeMap<&'a Scope, Vec<Source<'a>>>,
    /// Each scope's filters, in the order in which they run.
    pub filters: BTreeMap<&'a Scope, Vec<DesiredFilter<'a>>>,
}

pub fn effective<'a>(configured: &'a [Configured], record: &'a Record) -> Desired<'a> {
    let places = configured.iter().map(|own| &own.place).chain(record.pushes.iter().map(|push| &push.place));
    let mut desired = Desired::default();
    let mut filter_places = BTreeMap::<_, Vec<_>>::new();
    for place in places.collect::<BTreeSet<_>>() {
        let view = View::of(place, configured, record);
        match place.kind() {
            Kind::Filter => filter_places.entry(&place.scope).or_default().push(view),
            Kind::Policy => {
                if let Some(policies) = view.policies() {
                    desired.policies.insert(&place.scope, policies);
                }
            }
        }
    }

    for (scope, views) in filter_places {
        let own = configured.iter().filter(|own| own.place.scope == *scope && own.place.kind() == Kind::Filter);
        let mut chain = filters(own, &views);
        make_names_unique(&mut chain);
        desired.filters.insert(scope, chain);
    }
    desired
}

/// Lays the pushes over one scope's configured filters.
fn filters<'a>(configured: impl Iterator<Item = &'a Configured>, views: &[View<'a>]) -> Vec<DesiredFilter<'a>> {
    let listed =
        |own: &'a Configured| DesiredFilter { name: own.place.name().to_owned(), source: Source::Configured(own) };
    let mut chain: Vec<_> = configured.map(listed).collect();
    let mut pushes: Vec<_> =
        views.iter().flat_map(|view| view.current().into_iter().map(move |push| (push, view))).collect();
    pushes.retain(|(push, _)| push.action != Action::Configure);
    pushes.sort_by_key(|(push, _)| (push.position.since, push.id));

    for &(push, view) in &pushes {
        let own_place = view.own.map(|own| &own.place);
        let replaced =
            chain.iter().position(|other| other.source.push().is_none() && Some(other.source.place()) == own_place);
        if let Some(at) = replaced {
            chain.remove(at);
        }

        let Some(source) = Source::of(push) else { continue };
        let name = view.name().to_owned();
        if chain.iter().any(|other| other.name == name && other.source.spec().runs_same_as(source.spec())) {
            continue;
        }
        let find = |wanted: &Anchor| chain.iter().position(|other| other.anchors().any(|anchor| anchor == *wanted));
        let next = push.position.before.iter().find_map(find);
        chain.insert(next.or(replaced).unwrap_or(chain.len()), DesiredFilter { name, source });
    }
    chain
}

/// What is configured has the first claim to its name, and then the push that is oldest.
fn make_names_unique(chain: &mut [DesiredFilter<'_>]) {
    let mut claims: Vec<_> = (0..chain.len()).collect();
    claims.sort_by_key(|&at| {
        chain[at].source.push().map(|push| (push.place.instead_of.is_none(), push.position.since, push.id))
    });
    let mut taken: BTreeSet<_> = chain.iter().map(|filter| filter.name.clone()).collect();
    let mut claimed = BTreeSet::new();
    for at in claims {
        let name = &mut chain[at].name;
        if !claimed.insert(name.clone()) {
            *name = (2..)
                .map(|count| format!("{name}_{count}"))
                .find(|free| taken.insert(free.clone()))
                .unwrap_or_default();
        }
    }
}

/// One place, as a replica with one configuration sees it.
pub struct View<'a> {
    pub place: &'a Place,
    /// Newest first.
    pub pushes: Vec<&'a Push>,
    /// What this replica has configured for the place.
    pub own: Option<&'a Configured>,
    /// The configured filter that the place was about is gone, and has no new version.
    is_vacated: bool,
}

impl<'a> View<'a> {
    pub fn of(place: &'a Place, configured: &'a [Configured], record: &'a Record) -> Self {
        let pushes: Vec<_> = record.pushes.iter().rev().filter(|push| push.place == *place).collect();
        let namesake = configured.iter().find(|own| own.place.scope == place.scope && own.place.filter == place.filter);
        let own = match &place.instead_of {
            None if place.kind() == Kind::Policy => namesake,
            None => None,
            Some(_) => {
                let is_subject = |own: &&Configured| own.is_subject_of(place);
                namesake.filter(is_subject).or_else(|| configured.iter().find(is_subject))
            }
        };
        let was_there = |other: &Configured| pushes.iter().any(|push| push.beside.contains(&other.content));
        let is_vacated = place.instead_of.is_some() && own.is_none() && namesake.is_none_or(was_there);
        Self { place, pushes, own, is_vacated }
    }

    /// The filter's name, as it is configured now.
    pub fn name(&self) -> &'a str {
        self.own.map_or(self.place, |own| &own.place).name()
    }

    pub fn fingerprint(&self) -> Option<Fingerprint> {
        self.own.map(|own| self.place.instead_of.as_ref().unwrap_or(&own.fingerprint).clone())
    }

    pub fn applies(&self, push: &Push) -> bool {
        push.over.contains(&self.fingerprint()) || (self.is_vacated && push.spec().is_some())
    }

    /// The pushes that apply and that none of those has replaced, newest first. A filter's place has several if they
    /// were made without knowledge of each other, and then all of them hold.
    pub fn current(&self) -> Vec<&'a Push> {
        self.current_among(&self.pushes)
    }

    fn current_among(&self, pushes: &[&'a Push]) -> Vec<&'a Push> {
        let applying: Vec<_> = pushes.iter().copied().filter(|push| self.applies(push)).collect();
        let is_replaced = |push: &Push| applying.iter().any(|later| later.replaces.contains(&push.id));
        let mut current: Vec<_> = applying.iter().copied().filter(|push| !is_replaced(push)).collect();
        current.sort_by_key(|push| push.action == Action::Configure);
        if self.place.kind() == Kind::Policy {
            current.truncate(1);
        }
        current
    }

    /// What runs while `push` is current, or none is.
    pub fn source(&self, push: Option<&'a Push>) -> Option<Source<'a>> {
        match push.filter(|push| push.action != Action::Configure) {
            Some(push) => Source::of(push),
            None => self.own.map(Source::Configured),
        }
    }

    /// What a rollback of `push` returns to, or of the configuration if no push is current.
    pub fn previous(&self, push: Option<&'a Push>) -> Previous<'a> {
        let current = self.current();
        let is_earlier = |other: &Push| match push {
            Some(push) => push.replaces.contains(&other.id) && other.id < push.id,
            None => current.iter().all(|own| own.id != other.id),
        };
        let history: Vec<_> = self.pushes.iter().copied().filter(|other| is_earlier(other)).collect();
        let is_pushed = push.is_some_and(|push| push.action != Action::Configure);
        let running = self.source(push).map(Source::spec);

        // Leaving what is configured must bring another rule, and never just take that one away.
        let is_other =
            |earlier: &&Push| earlier.spec().is_some_and(|spec| running.is_none_or(|own| !own.runs_same_as(spec)));
        let replaced = if is_pushed { self.current_among(&history).first().copied() } else { None };
        match replaced.or_else(|| history.iter().copied().find(is_other)) {
            Some(earlier) => Previous::Push(earlier),
            None if history.is_empty() && push.is_some_and(|push| !push.replaces.is_empty()) => Previous::Forgotten,
            None if is_pushed => Previous::Configured,
            None => Previous::Nothing,
        }
    }

    /// The live policy, and then those that rollbacks would reach. None if the place has no policy.
    fn policies(&self) -> Option<Vec<Source<'a>>> {
        let mut push = self.current().first().copied();
        let mut policies = vec![self.source(push)?];
        loop {
            push = match self.previous(push) {
                Previous::Push(earlier) => Some(earlier),
                Previous::Configured => None,
                Previous::Forgotten | Previous::Nothing => break,
            };
            let Some(source) = self.source(push) else { break };
            policies.push(source);
            if push.is_none() {
                break;
            }
        }
        Some(policies)
    }
}

pub enum Previous<'a> {
    Push(&'a Push),
    /// What the configuration names, which may be nothing.
    Configured,
    /// There was an earlier push, and it is no longer kept.
    Forgotten,
    Nothing,
}
