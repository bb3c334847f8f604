// Package pointsman has what a policy or a filter imports: the gateway's types under short names, and its answers.
package pointsman

import (
	"encoding/json"
	"errors"
	"slices"
	"strings"

	observerHooks "policy/bindings/export_pointsman_routing_observer"
	host "policy/bindings/pointsman_routing_host"
	"policy/bindings/runtime"
	"policy/bindings/types"
	_ "policy/bindings/wit_exports"
)

type (
	Request = host.Request
	Workers = host.Workers
	Outcome = host.Outcome
	Level   = host.Level
)

const (
	LevelDebug = host.LevelDebug
	LevelInfo  = host.LevelInfo
	LevelWarn  = host.LevelWarn
	LevelError = host.LevelError
)

var (
	NowMs  = host.NowMs
	Random = host.Random
)

// Log writes to the gateway's log.
func Log(level Level, message string) {
	host.Log(level, message)
}

// Declare tells the gateway what the rule is. Call it from Check.
// A filter can declare its kind: "requirement", which is the default, "room" or "cache".
// Any rule can also declare "stateless". The gateway may then run several instances, and never calls Finished.
func Declare(kind string) {
	host.Declare(kind)
}

// RuleId returns the rule's scope and name, such as "model:llama/quota".
func RuleId() string {
	return host.RuleId()
}

// CheckPointer returns why SetField would refuse that pointer, or nil. With it, Check can refuse a setting.
func CheckPointer(pointer string) error {
	return asError(host.CheckPointer(pointer).Get())
}

// CheckHeader returns why Header would never give a value for that name, or nil.
func CheckHeader(name string) error {
	return asError(host.CheckHeader(name).Get())
}

func asError(refusal string, isRefused bool) error {
	if isRefused {
		return errors.New(refusal)
	}
	return nil
}

// AddMetric adds to the rule's own counter in the gateway's metrics.
func AddMetric(name string, labels map[string]string, amount float64) {
	host.AddMetric(name, pairs(labels), amount)
}

// SetMetric sets the rule's own gauge in the gateway's metrics.
func SetMetric(name string, labels map[string]string, value float64) {
	host.SetMetric(name, pairs(labels), value)
}

func pairs(labels map[string]string) (all []types.Tuple2[string, string]) {
	for name, value := range labels {
		all = append(all, types.Tuple2[string, string]{F0: name, F1: value})
	}
	return all
}

// An Observer hears once of each ticket that it routed, let through or held.
type Observer interface {
	Finished(*Outcome)
}

func configure(rule interface{ Check() error }, settings string) types.Result[types.Unit, string] {
	decoder := json.NewDecoder(strings.NewReader(settings))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(rule)
	if err == nil {
		err = rule.Check()
	}
	if err != nil {
		return types.Err[types.Unit](err.Error())
	}
	return types.Ok[types.Unit, string](types.Unit{})
}

func observe(rule any) {
	observerHooks.Finished = func(outcome *Outcome) {
		defer outcome.Drop()
		if observer, ok := rule.(Observer); ok {
			runtime.CollectIfDue()
			observer.Finished(outcome)
		}
	}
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
