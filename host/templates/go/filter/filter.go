// Keeps one region's requests on that region's workers.
package main

import (
	"strings"

	"policy/pointsman"
)

// The exported fields are the operator's settings.
type ownRegion struct {
	Region string `json:"region"`
}

func (f *ownRegion) Check() error {
	return nil
}

func (f *ownRegion) Apply(request *pointsman.Request, workers *pointsman.Workers) pointsman.Verdict {
	wanted := request.Header("x-region").SomeOr("")
	if !strings.EqualFold(wanted, f.Region) {
		return pointsman.KeepAll()
	}
	return pointsman.Keep(workers.LabelEquals("region", f.Region))
}

func init() {
	pointsman.Export(&ownRegion{Region: "eu"})
}

// The gateway calls the exports, and never this.
func main() {}
