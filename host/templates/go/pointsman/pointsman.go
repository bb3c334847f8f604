// Package pointsman has what a policy imports: the gateway's types under short names, and the decisions.
package pointsman

import (
	"encoding/json"
	"slices"
	"strings"

	observerHooks "policy/bindings/export_pointsman_routing_observer"
	policyHooks "policy/bindings/export_pointsman_routing_policy"
	host "policy/bindings/pointsman_routing_host"
	wit "policy/bindings/pointsman_routing_policy"
	"policy/bindings/runtime"
	"policy/bindings/types"
	_ "policy/bindings/wit_exports"
)

type (
	Request  = host.Request
	Workers  = host.Workers
	Outcome  = host.Outcome
	Decision = wit.Decision
)

var (
	NowMs  = host.NowMs
	Random = host.Random
)

// A Policy is a pointer to a struct, into which the operator's settings are read as JSON.
type Policy interface {
	// Check refuses settings that make no sense.
	Check() error
	// Select places one request. There is always at least one worker.
	Select(*Request, *Workers) Decision
}

// An Observer is a Policy that hears once of each ticket that it routed or held.
type Observer interface {
	Finished(*Outcome)
}

// Export makes policy the one that the gateway calls. Call it from init.
func Export(policy Policy) {
	policyHooks.Configure = func(settings string) types.Result[types.Unit, string] {
		decoder := json.NewDecoder(strings.NewReader(settings))
		decoder.DisallowUnknownFields()
		err := decoder.Decode(policy)
		if err == nil {
			err = policy.Check()
		}
		if err != nil {
			return types.Err[types.Unit](err.Error())
		}
		return types.Ok[types.Unit, string](types.Unit{})
	}
	// A call traps unless it gives its handles back.
	policyHooks.Select = func(request *Request, workers *Workers) types.Result[Decision, string] {
		defer request.Drop()
		defer workers.Drop()
		runtime.CollectIfDue()
		return types.Ok[Decision, string](policy.Select(request, workers))
	}
	observerHooks.Finished = func(outcome *Outcome) {
		defer outcome.Drop()
		if observer, ok := policy.(Observer); ok {
			runtime.CollectIfDue()
			observer.Finished(outcome)
		}
	}
}

// Route sends the request to the worker at index. The branch says why, and is counted in the metrics.
func Route(index int, branch string) Decision {
	return wit.MakeDecisionRoute(wit.Choice{Index: uint32(index), Branch: branch})
}

// Hold asks again when loads change. Held requests are offered lowest number first.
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

// Least returns the position of the least value. Ties are drawn at random, so that an idle fleet is used evenly.
func Least(values []float64) int {
	lowest := slices.Min(values)
	var ties []int
	for i, value := range values {
		if value == lowest {
			ties = append(ties, i)
		}
	}
	return ties[int(Random()*float64(len(ties)))]
}
