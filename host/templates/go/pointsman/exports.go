package pointsman

import (
	hooks "policy/bindings/export_pointsman_routing_policy"
	wit "policy/bindings/pointsman_routing_policy"
	"policy/bindings/runtime"
	"policy/bindings/types"
)

type Decision = wit.Decision

// A Policy is a pointer to a struct, into which the operator's settings are read as JSON.
type Policy interface {
	// Check refuses settings that make no sense.
	Check() error
	// Select places one request. There is always at least one worker.
	Select(*Request, *Workers) Decision
}

// Export makes rule the one that the gateway calls. Call it from init.
func Export(rule Policy) {
	hooks.Configure = func(settings string) types.Result[types.Unit, string] { return configure(rule, settings) }
	// A call traps unless it gives its handles back.
	hooks.Select = func(request *Request, workers *Workers) types.Result[Decision, string] {
		defer request.Drop()
		defer workers.Drop()
		runtime.CollectIfDue()
		return types.Ok[Decision, string](rule.Select(request, workers))
	}
	observe(rule)
}

// Route sends the request to the worker at index. The branch says why, and is counted in the metrics.
func Route(index int, branch string) Decision {
	return wit.MakeDecisionRoute(wit.Choice{Index: uint32(index), Branch: branch})
}

// Hold asks again when loads change. Held requests go by priority, then lowest order, then tenants' shares.
func Hold(order float64) Decision {
	return wit.MakeDecisionHold(order)
}

// Reject answers the client with a status from 400 to 599, and with Retry-After if retryAfterMs is above 0.
func Reject(status uint16, message string, retryAfterMs float64) Decision {
	refusal := wit.Refusal{Status: status, Message: message}
	if retryAfterMs > 0 {
		refusal.RetryAfterMs = types.Some(retryAfterMs)
	}
	return wit.MakeDecisionReject(refusal)
}

// Skip is for the "prefill" pool only: it lets the decode worker do the prefill itself.
func Skip() Decision {
	return wit.MakeDecisionSkip()
}
