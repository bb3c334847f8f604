// Package export_pointsman_routing_filter is where the generated exports look for the filter.
package export_pointsman_routing_filter

import (
	wit "policy/bindings/pointsman_routing_filter"
	"policy/bindings/types"
)

var (
	Configure func(settings string) types.Result[types.Unit, string]
	Apply     func(*wit.Request, *wit.Workers) types.Result[wit.Verdict, string]
)
