//! The WIT's `request`.

use pointsman_core::counters::{Amount, Counter};
use pointsman_core::policy::{Fault, Input, Kind, Line, Named};
use pointsman_core::types::Millis;
use pointsman_protocol::caller;
use pointsman_protocol::prompt::MediaKind;
use pointsman_protocol::text::{clip, printable};
use wasmtime::Result;
use wasmtime::component::Resource;

use super::{MAX_NAME_BYTES, Request, host};
use crate::effects;
use crate::sandbox::Sandbox;

/// Epochs cannot interrupt a host call, so one call copies at most this many bytes, characters or tokens.
const MAX_PROMPT_ITEMS: u32 = 16 << 20;
const MAX_REASON_BYTES: usize = 1024;

impl Sandbox {
    /// None if there can be no such counter, which makes the call end in an error.
    fn checked_counter(&mut self, function: &str, name: String, key: &str, window_ms: f64) -> Option<Counter> {
        match Counter::new(name, key, Millis(window_ms)) {
            Ok(counter) => Some(counter),
            Err(cause) => {
                self.asked.refuse(function, cause);
                None
            }
        }
    }
}

impl host::HostRequest for Sandbox {
    fn id(&mut self, _: Resource<Request>) -> Result<String> {
        Ok(self.request()?.id.to_string())
    }

    fn ticket(&mut self, _: Resource<Request>) -> Result<u64> {
        Ok(self.snapshot()?.ticket)
    }

    fn path(&mut self, _: Resource<Request>) -> Result<String> {
        Ok(self.request()?.uri.path().to_owned())
    }

    fn model(&mut self, _: Resource<Request>) -> Result<Option<String>> {
        Ok(Some(self.request()?.model.id.to_string()))
    }

    fn adapter(&mut self, _: Resource<Request>) -> Result<Option<String>> {
        Ok(self.request()?.model.adapter.as_deref().map(str::to_owned))
    }

    fn header(&mut self, _: Resource<Request>, name: String) -> Result<Option<String>> {
        let value = self.request()?.header(&name);
        if value.is_none() && (caller::is_header(&name) || self.request()?.headers.contains_key(&*name)) {
            self.console.note_hidden_header(&name);
        }
        self.noted(Named::Header, &name, value)
    }

    fn field(&mut self, _: Resource<Request>, pointer: String) -> Result<Option<String>> {
        let value = self.request()?.prompt.field(&pointer);
        self.noted(Named::Field, &pointer, value)
    }

    fn long_field(&mut self, _: Resource<Request>, pointer: String, limit: u32) -> Result<Option<String>> {
        let value = self.request()?.prompt.long_field(&pointer, limit.min(MAX_PROMPT_ITEMS) as usize);
        self.noted(Named::Field, &pointer, value)
    }

    fn session(&mut self, _: Resource<Request>) -> Result<Option<String>> {
        let value = self.request()?.session().map(str::to_owned);
        self.noted(Named::Session, "", value)
    }

    fn tokens(&mut self, _: Resource<Request>, limit: u32) -> Result<Vec<u32>> {
        let tokens = self.noting(Input::Tokens).request()?.prompt.tokens();
        Ok(tokens[..tokens.len().min(limit.min(MAX_PROMPT_ITEMS) as usize)].to_vec())
    }

    fn text(&mut self, _: Resource<Request>, limit: u32) -> Result<String> {
        Ok(self.noting(Input::Text).request()?.prompt.text(limit.min(MAX_PROMPT_ITEMS) as usize))
    }

    fn prompt_tokens(&mut self, _: Resource<Request>) -> Result<f64> {
        Ok(self.request()?.prompt_tokens.as_f64())
    }

    fn held_ms(&mut self, _: Resource<Request>) -> Result<f64> {
        Ok(self.snapshot()?.held.0)
    }

    fn can_hold(&mut self, _: Resource<Request>) -> Result<bool> {
        Ok(self.hold_left()?.can_hold)
    }

    fn others_held(&mut self, _: Resource<Request>) -> Result<u32> {
        Ok(self.snapshot()?.others_held)
    }

    fn hold_left_ms(&mut self, _: Resource<Request>) -> Result<f64> {
        Ok(self.hold_left()?.time.0)
    }

    fn wait_in_line(&mut self, _: Resource<Request>, name: String, at_most_ms: f64) -> Result<()> {
        if at_most_ms.is_nan() {
            return Err(Fault::bad_output("it gave `wait-in-line` a NaN").into());
        }
        let line = Line::new(&name, self.console.name(), &self.snapshot()?.candidates, Millis(at_most_ms));
        self.line = Some((line, printable(clip(&name, MAX_NAME_BYTES)).into()));
        Ok(())
    }

    fn skip_outcome(&mut self, _: Resource<Request>) -> Result<()> {
        self.skips_outcome = true;
        Ok(())
    }

    fn max_output_tokens(&mut self, _: Resource<Request>) -> Result<Option<f64>> {
        let limit = self.noting(Input::OutputLimit).snapshot()?.output_limit();
        self.reads.output_limit = limit.map(|limit| limit as f32);
        Ok(limit)
    }

    fn tenant(&mut self, _: Resource<Request>) -> Result<Option<String>> {
        let value = self.request()?.caller.tenant.as_ref().map(|tenant| tenant.name.to_string());
        self.noted(Named::Tenant, "", value)
    }

    fn priority(&mut self, _: Resource<Request>) -> Result<f64> {
        Ok(self.request()?.caller.priority.into())
    }

    fn tenant_weight(&mut self, _: Resource<Request>) -> Result<f64> {
        Ok(self.request()?.caller.weight())
    }

    fn tenant_max_in_flight(&mut self, _: Resource<Request>) -> Result<Option<f64>> {
        Ok(self.request()?.caller.max_in_flight().map(f64::from))
    }

    fn tenant_in_flight(&mut self, _: Resource<Request>) -> Result<f64> {
        self.has_read_loads = true;
        Ok(self.snapshot()?.tenant_load.in_flight as f64)
    }

    fn tenant_active_tokens(&mut self, _: Resource<Request>) -> Result<f64> {
        self.has_read_loads = true;
        Ok(self.snapshot()?.tenant_load.active_tokens.as_f64())
    }

    fn tenant_held(&mut self, _: Resource<Request>) -> Result<f64> {
        Ok(self.snapshot()?.tenant_held.into())
    }

    fn cap_tenant(&mut self, _: Resource<Request>, max_in_flight: f64) -> Result<()> {
        if max_in_flight.is_nan() || max_in_flight < 1.0 {
            return Err(
                Fault::bad_output(format!("it gave `cap-tenant` {max_in_flight}, which is not 1 or more")).into()
            );
        }
        let cap = max_in_flight.ceil() as u32;
        self.tenant_cap = Some(self.tenant_cap.map_or(cap, |earlier| earlier.min(cap)));
        Ok(())
    }

    fn return_share(&mut self, _: Resource<Request>) -> Result<Option<f64>> {
        Ok(self.snapshot()?.session.return_share)
    }

    fn inferred_session(&mut self, _: Resource<Request>) -> Result<Option<String>> {
        Ok(self.noting(Input::InferredSession).request()?.inferred_session())
    }

    fn session_turns(&mut self, _: Resource<Request>) -> Result<f64> {
        Ok(self.snapshot()?.session.turns.into())
    }

    fn session_in_flight(&mut self, _: Resource<Request>) -> Result<f64> {
        Ok(self.snapshot()?.session.in_flight.into())
    }

    fn session_pause_ms(&mut self, _: Resource<Request>) -> Result<Option<f64>> {
        Ok(self.noting(Input::InferredSession).request()?.pause().map(|pause| pause.0))
    }

    fn session_resident_ms(&mut self, _: Resource<Request>) -> Result<Option<f64>> {
        Ok(self.snapshot()?.session.resident_for.map(|time| time.0))
    }

    fn session_tokens(&mut self, _: Resource<Request>) -> Result<f64> {
        Ok(self.snapshot()?.session.tokens.into())
    }

    fn explain(&mut self, _: Resource<Request>, mut reason: String) -> Result<()> {
        if reason.len() > MAX_REASON_BYTES {
            reason = clip(&reason, MAX_REASON_BYTES).to_owned();
        }
        self.reason = Some(reason);
        Ok(())
    }

    fn media(&mut self, _: Resource<Request>, kind: String) -> Result<f64> {
        let Some(kind) = MediaKind::named(&kind) else {
            self.asked.refuse("media", "the kinds are image, audio and video");
            return Ok(0.0);
        };
        Ok(self.request()?.media[kind as usize].into())
    }

    fn tenant_limit(&mut self, _: Resource<Request>, name: String) -> Result<Option<f64>> {
        Ok(self.request()?.caller.limits().named(&name).and_then(|limit| *limit))
    }

    fn may_use_model(&mut self, _: Resource<Request>, name: String) -> Result<bool> {
        let may_use = self.snapshot()?.may_use_model(&name);
        self.reads.note_name(Named::Model, &name, may_use);
        Ok(may_use)
    }

    fn set_field(&mut self, _: Resource<Request>, pointer: String, json: String) -> Result<()> {
        self.ask("set-field", effects::field(&pointer, Some(json)))
    }

    fn remove_field(&mut self, _: Resource<Request>, pointer: String) -> Result<()> {
        self.ask("remove-field", effects::field(&pointer, None))
    }

    fn cap_output(&mut self, _: Resource<Request>, tokens: f64) -> Result<()> {
        self.ask("cap-output", effects::output_cap(tokens))
    }

    fn set_header(&mut self, _: Resource<Request>, name: String, value: String) -> Result<()> {
        self.ask("set-header", effects::header(&name, Some(value)))
    }

    fn remove_header(&mut self, _: Resource<Request>, name: String) -> Result<()> {
        self.ask("remove-header", effects::header(&name, None))
    }

    fn set_reply_header(&mut self, _: Resource<Request>, name: String, value: String) -> Result<()> {
        self.ask("set-reply-header", effects::reply_header(&name, value))
    }

    fn send_to_model(&mut self, _: Resource<Request>, name: String) -> Result<()> {
        self.ask("send-to-model", effects::model(&name, self.kind == Kind::Filter))
    }

    fn counter(&mut self, _: Resource<Request>, name: String, key: String, window_ms: f64) -> Result<f64> {
        let Some(counter) = self.checked_counter("counter", name, &key, window_ms) else { return Ok(0.0) };
        let total = self.snapshot()?.counted(&counter);
        if let Some(read) = self.reads.note_counter(counter) {
            read.total = total.is_finite().then_some(total);
        }
        Ok(total)
    }

    fn counter_wait_ms(
        &mut self,
        _: Resource<Request>,
        name: String,
        key: String,
        window_ms: f64,
        at_most: f64,
    ) -> Result<f64> {
        let Some(counter) = self.checked_counter("counter-wait-ms", name, &key, window_ms) else { return Ok(0.0) };
        let snapshot = self.snapshot()?;
        let total = snapshot.counted(&counter);
        let Millis(wait_ms) = snapshot.counters.wait(&counter, at_most);
        if let Some(read) = self.reads.note_counter(counter) {
            read.total = read.total.or(total.is_finite().then_some(total));
            read.wait_ms = Some(wait_ms);
        }
        Ok(wait_ms)
    }

    fn counter_unheard(&mut self, _: Resource<Request>, name: String, key: String, window_ms: f64) -> Result<f64> {
        let Some(counter) = self.checked_counter("counter-unheard", name, &key, window_ms) else { return Ok(0.0) };
        Ok(self.snapshot()?.unheard(&counter))
    }

    fn count(&mut self, _: Resource<Request>, name: String, key: String, window_ms: f64, amount: f64) -> Result<()> {
        self.ask("count", effects::charge(name, &key, window_ms, Amount::Fixed(amount)))
    }

    fn count_usage(
        &mut self,
        _: Resource<Request>,
        name: String,
        key: String,
        window_ms: f64,
        prompt: f64,
        cached: f64,
        output: f64,
    ) -> Result<()> {
        self.ask("count-usage", effects::charge(name, &key, window_ms, Amount::ByUsage { prompt, cached, output }))
    }

    fn drop(&mut self, _: Resource<Request>) -> Result<()> {
        Ok(())
    }
}
