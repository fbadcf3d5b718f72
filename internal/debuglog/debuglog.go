// Package debuglog prints what Pillion does, when PILLION_LOG is debug. Callers
// log names, places and times, and never a value, a header, a query or an error's text.
package debuglog

import (
	"errors"
	"io"
	"log/slog"
	"os"
	"strings"
	"time"
)

// Variable turns the log on.
const Variable = "PILLION_LOG"

// logger is not slog's default, to which libraries send their requests whole.
var logger = slog.New(slog.DiscardHandler)

// Start sends the log to w if the environment asks for it. Call it before any other goroutine logs.
func Start(w io.Writer) error {
	switch strings.ToLower(strings.TrimSpace(os.Getenv(Variable))) {
	case "", "off":
		logger = slog.New(slog.DiscardHandler)
	case "debug":
		logger = slog.New(slog.NewTextHandler(w, &slog.HandlerOptions{Level: slog.LevelDebug})).With("pid", os.Getpid())
	default:
		return errors.New(Variable + " takes debug or off; correct it, or unset it")
	}
	return nil
}

// Step logs that a step begins, and returns the function that logs its end and time.
func Step(name string, attributes ...any) (end func()) {
	logger.Debug("begin "+name, attributes...)
	began := time.Now()
	return func() { Call("end "+name, began, attributes...) }
}

// Call logs a call to a service that has just ended.
func Call(name string, began time.Time, attributes ...any) {
	logger.Debug(name, append(attributes, "took", time.Since(began).Round(10*time.Microsecond))...)
}
