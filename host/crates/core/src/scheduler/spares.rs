//! More instances of a stateless policy, so that a request need not wait while its first one decides another.
//!
//! There are never more than there are threads that submit requests.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::accounting::LoadCopy;
use crate::policy::{Deployment, Policy};
use crate::supervisor::{PolicySupervisor, State, Surroundings};

pub struct Spare {
    pub deployment: Arc<Deployment>,
    pub instance: Box<dyn Policy>,
    pub loads: LoadCopy,
    generation: u64,
}

#[derive(Default)]
pub struct Spares(Mutex<Vec<Spare>>);

impl Spares {
    /// None unless the scope's policy is stateless and has been working.
    pub fn take(&self, supervisor: &PolicySupervisor, surroundings: &Surroundings) -> Option<Spare> {
        let generation = supervisor.generation();
        let kept = self.0.lock().pop();
        kept.filter(|spare| spare.generation == generation).or_else(|| {
            let is_working = matches!(supervisor.state(), State::Live | State::FellBack);
            let deployment = Some(supervisor.current()).filter(|it| is_working && it.program.is_stateless())?;
            Some(Spare {
                instance: surroundings.start(&deployment).ok()?,
                deployment,
                loads: LoadCopy::default(),
                generation,
            })
        })
    }

    pub fn put(&self, spare: Spare) {
        self.0.lock().push(spare);
    }
}
