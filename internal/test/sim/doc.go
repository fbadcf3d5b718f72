// Package sim holds the state engine to its promises. Its tests run the real
// engine in several simulated processes over one faulty store, where a seed
// decides the order and the fate of every request, and check what the processes
// saw against a model.
//
//	go test ./internal/test/sim -run TestSchedules -schedules 100000 -timeout 0 -v
//	go test ./internal/test/sim -run TestSchedules -seed 42 -v    # one schedule, step by step
package sim
