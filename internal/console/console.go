// Package console prints Pillion's own words.
package console

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"unicode"
)

// Say writes Pillion's own words to standard error. Each line gets a prefix, so
// text that came from outside cannot pass for a CI system's command.
func Say(format string, args ...any) {
	text := Printable(fmt.Sprintf(format, args...))
	fmt.Fprintf(os.Stderr, "pillion: %s\n", strings.ReplaceAll(text, "\n", "\npillion: "))
}

// Printable takes out of text what a terminal or a CI system would act on.
func Printable(text string) string {
	text = strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && r != '\n' && r != '\t' {
			return unicode.ReplacementChar
		}
		return r
	}, text)
	return strings.ReplaceAll(strings.ReplaceAll(text, "##vso[", "## vso["), "##[", "## [")
}

// Parts returns the errors that errors.Join has put in err, or else err alone. For nil it returns none.
func Parts(err error) (parts []error) {
	if err == nil {
		return nil
	}
	joined, ok := err.(interface{ Unwrap() []error })
	// An error that wraps several in a sentence of its own is one part.
	if !ok || errors.Join(joined.Unwrap()...).Error() != err.Error() {
		return []error{err}
	}
	for _, member := range joined.Unwrap() {
		parts = append(parts, Parts(member)...)
	}
	return parts
}
