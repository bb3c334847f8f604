// Package export_pointsman_routing_observer is where the generated exports look for the observer.
package export_pointsman_routing_observer

import host "policy/bindings/pointsman_routing_host"

var Finished func(*host.Outcome)
