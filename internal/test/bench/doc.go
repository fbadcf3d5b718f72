// Package bench times whole commands of Pillion and its peers over a slow link.
// `make bench` runs it and prints two Markdown tables. To run some rows:
//
//	go test ./internal/test/bench -run '^$' -timeout 0 -bench 'Goals/tofu-push'
//	go test ./internal/test/bench -run '^$' -timeout 0 -bench 'Wide/(states|audit)' -quick
//
// -quick runs each row once at a small size, to show that it works. -requests
// prints each timed command's requests. -out FILE also writes the tables there.
// -binary PATH times a pillion that is already built, to compare two.
package bench
