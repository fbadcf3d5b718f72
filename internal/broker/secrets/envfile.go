package secrets

import (
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/pillion-iac/pillion/internal/files"
	"github.com/pillion-iac/pillion/providers"
)

const (
	maxEnvFile   = 16 << 20
	variableName = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"
	blank        = " \t"
)

// ReadEnvFile reads the NAME=value lines of a .env file. Nothing is expanded,
// and an error gives a line number and none of the content.
//
// The dotenv libraries do not serve here: they drop a password's $NAME and
// backslashes without a word, and quote the file in their errors.
func ReadEnvFile(path string) (map[string]string, error) {
	text, err := files.ReadText(path, maxEnvFile)
	if err != nil {
		return nil, err
	}
	values, lines := map[string]string{}, map[string]int{}
	rest := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text))
	for line := 1; rest != ""; {
		name, value, after, err := cutAssignment(rest, values)
		statement := rest[:len(rest)-len(after)]
		switch {
		case err != nil:
		case !utf8.ValidString(value):
			err = errors.New("this value is not UTF-8 text; save the file as UTF-8")
		case len(value) > providers.MaxSecretSize:
			err = fmt.Errorf("this value is longer than %d bytes", providers.MaxSecretSize)
		case lines[name] != 0:
			err = fmt.Errorf("this name is already set on line %d; keep one of the two", lines[name])
		case name != "":
			values[name], lines[name] = value, line
		}
		if err != nil {
			return nil, fmt.Errorf("%s, line %d: %w", path, line, err)
		}
		line, rest = line+strings.Count(statement, "\n"), after
	}
	return values, nil
}

// cutAssignment takes one statement off text. The name is empty for a blank line or a comment.
func cutAssignment(text string, earlier map[string]string) (name, value, rest string, err error) {
	line, rest, _ := strings.Cut(text, "\n")
	if isComment(line) {
		return "", "", rest, nil
	}
	left, right, found := strings.Cut(line, "=")
	words := strings.Fields(left)
	if len(words) == 2 && words[0] == "export" {
		words = words[1:]
	}
	if !found || len(words) != 1 || strings.Trim(words[0], variableName+".-") != "" {
		return "", "", "", errors.New("expected NAME=value; put quotes around a value that spans lines")
	}
	value = strings.TrimLeft(right, blank)
	if value != "" && strings.ContainsRune("\"'", rune(value[0])) {
		value, rest, err = cutQuoted(text[len(line)-len(value):], earlier)
		return words[0], value, rest, err
	}
	for i := range len(right) {
		if right[i] == '#' && i > 0 && strings.ContainsRune(blank, rune(right[i-1])) {
			right = right[:i]
			break
		}
		if isReference(right[i:], earlier) {
			return "", "", "", errReference
		}
	}
	return words[0], strings.Trim(right, blank), rest, nil
}

// cutQuoted takes a quoted value, and the rest of its last line, off text.
func cutQuoted(text string, earlier map[string]string) (value, rest string, err error) {
	var out strings.Builder
	for i, quote := 1, text[0]; i < len(text); i++ {
		switch char := text[i]; {
		case char == quote:
			tail, rest, _ := strings.Cut(text[i+1:], "\n")
			if !isComment(tail) {
				return "", "", errors.New("text follows this value's closing quote; a quote is missing, or one inside the value needs a backslash and double quotes")
			}
			return out.String(), rest, nil
		case quote == '\'':
			out.WriteByte(char)
		case char == '\\' && i+1 < len(text) && strings.IndexByte(escapes, text[i+1]) >= 0:
			i++
			out.WriteByte(escaped[strings.IndexByte(escapes, text[i])])
		case isReference(text[i:], earlier):
			return "", "", errReference
		default:
			out.WriteByte(char)
		}
	}
	return "", "", errors.New("this value's quote is never closed")
}

// In double quotes, a backslash and a byte of escapes stand for that of escaped.
const (
	escapes = "nr\"\\$`"
	escaped = "\n\r\"\\$`"
)

var errReference = errors.New("this value seems to refer to a variable, and nothing is expanded; write the value out, or put it in single quotes to keep the $")

// isReference reports whether text starts with ${, or with $ and a name that the file has set.
func isReference(text string, earlier map[string]string) bool {
	after, ok := strings.CutPrefix(text, "$")
	if !ok {
		return false
	}
	_, set := earlier[after[:len(after)-len(strings.TrimLeft(after, variableName))]]
	return set || strings.HasPrefix(after, "{")
}

func isComment(line string) bool {
	line = strings.TrimSpace(line)
	return line == "" || line[0] == '#'
}
