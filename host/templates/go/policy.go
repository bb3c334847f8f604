// Routes to the worker with the least work for its weight.
package main

import (
	"errors"

	"policy/pointsman"
)

// The exported fields are the operator's settings.
type leastWork struct {
	// The price of a request in flight, in tokens.
	RequestTokens float64 `json:"request_tokens"`
	// The URL of a worker to drain.
	Avoid string `json:"avoid"`
}

func (p *leastWork) Check() error {
	if p.RequestTokens < 0 || p.RequestTokens > 1e9 {
		return errors.New("`request_tokens` must be a number from 0 to 1e9")
	}
	return nil
}

func (p *leastWork) Select(request *pointsman.Request, workers *pointsman.Workers) pointsman.Decision {
	prompt := request.PromptTokens()
	queued := workers.PrefillTokens()
	cached := workers.CachedTokens()
	inFlight := workers.InFlight()

	cost := make([]float64, len(queued))
	for i, weight := range workers.Weights() {
		cost[i] = (queued[i] + prompt - cached[i] + p.RequestTokens*inFlight[i]) / weight
	}

	if p.Avoid != "" {
		for i, url := range workers.Label("url") {
			if url.SomeOr("") == p.Avoid {
				cost[i] += 1e15
			}
		}
	}

	workers.Annotate("cost", cost)
	return pointsman.Route(pointsman.Least(cost), "least_work")
}

func init() {
	pointsman.Export(&leastWork{RequestTokens: 500})
}

// The gateway calls the exports, and never this.
func main() {}
