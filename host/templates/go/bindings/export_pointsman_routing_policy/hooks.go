// Package export_pointsman_routing_policy is where the generated exports look for the policy.
package export_pointsman_routing_policy

import (
	wit "policy/bindings/pointsman_routing_policy"
	"policy/bindings/types"
)

var (
	Configure func(settings string) types.Result[types.Unit, string]
	Select    func(*wit.Request, *wit.Workers) types.Result[wit.Decision, string]
)
