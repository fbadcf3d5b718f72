// Package cloud holds what the providers of the three clouds share.
package cloud

import (
	"encoding/json"
	"errors"
	"net/http"
	"time"

	"github.com/pillion-iac/pillion/internal/retry"
)

// ErrIncomplete is for a reply that lacks a part that the service always sends.
var ErrIncomplete = errors.New("the service's reply is incomplete")

// Poll paces the wait for something that a service finishes after it has answered.
var Poll = retry.Backoff{First: 100 * time.Millisecond, Max: 3 * time.Second}

// SetAll gives each of the variables the value, unless that is empty.
func SetAll(variables map[string]string, value string, names ...string) {
	for _, name := range names {
		if value != "" {
			variables[name] = value
		}
	}
}

// SecondsLeft is a token's remaining life as SDKs want it: whole, and never zero.
func SecondsLeft(expires time.Time) int64 { return max(int64(time.Until(expires).Seconds()), 1) }

// Reply answers a child's request for credentials.
func Reply(w http.ResponseWriter, status int, body map[string]any) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body)
}

// Refuse answers a child's request with an OAuth error.
func Refuse(w http.ResponseWriter, status int, code, reason string) {
	Reply(w, status, map[string]any{"error": code, "error_description": "pillion: " + reason})
}
