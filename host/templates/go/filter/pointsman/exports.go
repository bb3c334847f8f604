package pointsman

import (
	hooks "policy/bindings/export_pointsman_routing_filter"
	wit "policy/bindings/pointsman_routing_filter"
	"policy/bindings/runtime"
	"policy/bindings/types"
)

type Verdict = wit.Verdict

// A Filter is a pointer to a struct, into which the operator's settings are read as JSON.
type Filter interface {
	// Check refuses settings that make no sense.
	Check() error
	// Apply judges one placement. There is always at least one worker.
	Apply(*Request, *Workers) Verdict
}

// Export makes rule the one that the gateway calls. Call it from init.
func Export(rule Filter) {
	hooks.Configure = func(settings string) types.Result[types.Unit, string] { return configure(rule, settings) }
	// A call traps unless it gives its handles back.
	hooks.Apply = func(request *Request, workers *Workers) types.Result[Verdict, string] {
		defer request.Drop()
		defer workers.Drop()
		runtime.CollectIfDue()
		return types.Ok[Verdict, string](rule.Apply(request, workers))
	}
	observe(rule)
}

// KeepAll lets the request go on, with all the workers.
func KeepAll() Verdict {
	return wit.MakeVerdictKeepAll()
}

// Keep takes a value for each worker. If a requirement keeps none, the client gets a 503 that names it.
func Keep(stays []bool) Verdict {
	return wit.MakeVerdictKeep(stays)
}

// Hold asks again when loads change. Held requests go by priority, then lowest order, then tenants' shares.
func Hold(order float64) Verdict {
	return wit.MakeVerdictHold(order)
}

// Reject answers the client with a status from 400 to 599, and with Retry-After if retryAfterMs is above 0.
func Reject(status uint16, message string, retryAfterMs float64) Verdict {
	refusal := wit.Refusal{Status: status, Message: message}
	if retryAfterMs > 0 {
		refusal.RetryAfterMs = types.Some(retryAfterMs)
	}
	return wit.MakeVerdictReject(refusal)
}
