package mask

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// patterns collects the byte strings to hide.
type patterns []string

func (p *patterns) add(spellings ...string) {
	for _, s := range spellings {
		if len(s) >= MinLength && (len(*p) == 0 || (*p)[len(*p)-1] != s) {
			*p = append(*p, s)
		}
	}
}

func (p *patterns) addSecret(secret string) {
	parts := split(secret)
	for _, value := range parts.values {
		p.addLineEndings(value)
		p.addEscaped(value)
		p.addBase64(value)
	}
	if len(parts.values) > 0 && parts.values[0] != secret {
		p.addBase64(secret) // with the white space around it
	}
	for _, line := range parts.lines {
		p.add(line)
		p.addEscaped(line)
	}
}

// addLineEndings adds s as it is, and as terminals and editors rewrite it.
func (p *patterns) addLineEndings(s string) {
	p.add(s)
	if strings.Contains(s, "\n") {
		unix := strings.ReplaceAll(s, "\r\n", "\n")
		p.add(unix, strings.ReplaceAll(unix, "\n", "\r\n"), strings.ReplaceAll(s, "\n", "\r\n"))
	}
}

func (p *patterns) addEscaped(s string) {
	query := url.QueryEscape(s)
	if query == s {
		return // no format escapes any of its bytes
	}
	component := strings.ReplaceAll(query, "+", "%20")
	p.add(query, component, strings.ReplaceAll(component, "%2F", "/"), url.PathEscape(s), url.User(s).String())

	plain, html := jsonString(s, false), jsonString(s, true)
	p.add(plain, html, asciiOnly(plain))
	if html != s {
		p.add(jsonString(plain, false), jsonString(html, true)) // a document inside a JSON log line
	}

	quoted := strconv.Quote(s)
	quoted = quoted[1 : len(quoted)-1]
	p.add(quoted, strings.ReplaceAll(strings.ReplaceAll(quoted, "${", "$${"), "%{", "%%{"))
}

// jsonString returns s as it stands between the quotes of a JSON string.
func jsonString(s string, escapeHTML bool) string {
	var out strings.Builder
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(escapeHTML)
	_ = encoder.Encode(s) // every string encodes
	return out.String()[1 : out.Len()-len("\"\n")]
}

// asciiOnly escapes the rest of Unicode, as Python's JSON encoder does.
func asciiOnly(s string) string {
	out := make([]byte, 0, len(s))
	for _, r := range s {
		switch {
		case r < utf8.RuneSelf:
			out = append(out, byte(r))
		case r == utf8.RuneError:
			return s // binary data has no such spelling
		default:
			for _, unit := range utf16.AppendRune(nil, r) {
				out = fmt.Appendf(out, `\u%04x`, unit)
			}
		}
	}
	return string(out)
}

// addBase64 adds s as it appears at each alignment inside encoded data: the
// characters that s alone decides, and those with the ending that s gives when it comes last.
func (p *patterns) addBase64(s string) {
	data := append(make([]byte, 2, 2+len(s)), s...)
	for before := range 3 {
		bits := 8 * (before + len(s))
		start := (8*before + 5) / 6
		standard := base64.StdEncoding.EncodeToString(data[2-before:])
		alphabets := []string{standard}
		if strings.ContainsAny(standard, "+/") {
			alphabets = append(alphabets, base64.URLEncoding.EncodeToString(data[2-before:]))
		}
		for _, encoded := range alphabets {
			p.add(encoded[start:bits/6], encoded[start:(bits+5)/6], encoded[start:])
		}
		if before == 0 {
			p.addWrapped(standard[:bits/6], 76) // base64
			p.addWrapped(standard[:bits/6], 64) // openssl
		}
	}
}

func (p *patterns) addWrapped(encoded string, width int) {
	lines := slices.Collect(slices.Chunk([]byte(encoded), width))
	if len(lines) > 1 {
		p.add(string(bytes.Join(lines, []byte("\n"))), string(bytes.Join(lines, []byte("\r\n"))))
	}
}

const (
	// A piece of a secret needs this many characters, punctuation aside, to be masked alone.
	minPiece = 8
	// A piece that reads as ordinary words needs this many.
	minWords = 16
)

// Parts returns the pieces of secret that are worth registering with a CI
// system's own masker. Each is one line of text, since those maskers would split
// a longer value and hide every lone brace in it.
func Parts(secret []byte) []string {
	all := split(string(secret))
	parts := slices.DeleteFunc(append(all.values, all.lines...), func(part string) bool {
		return !utf8.ValidString(part) || strings.ContainsAny(part, "\r\n\x00")
	})
	slices.Sort(parts)
	return slices.Compact(parts)
}

// pieces are what a program may print of one secret.
type pieces struct {
	values []string // the secret first, then the values of its fields
	lines  []string
}

func split(secret string) pieces {
	var p pieces
	trimmed := strings.TrimSpace(secret)
	switch {
	case len(secret) < MinLength || trimmed == "":
	case len(trimmed) < MinLength:
		p.values = []string{secret}
	default:
		p.addValue(trimmed)
	}
	return p
}

func (p *pieces) addValue(value string) {
	p.values = append(p.values, value)
	var document any
	isJSON := strings.ContainsAny(value[:1], `{["`) && json.Unmarshal([]byte(value), &document) == nil
	if isJSON {
		p.addFields("", document)
	}
	if !strings.Contains(value, "\n") || !utf8.ValidString(value) {
		return
	}
	for line := range strings.Lines(value) {
		line = strings.TrimSpace(line)
		if meaningful(line) {
			p.lines = append(p.lines, line)
		}
		// A setting in YAML, INI or .env form.
		if i := strings.IndexAny(line, ":="); i > 0 && !isJSON {
			name, setting := strings.Trim(line[:i], `"' `), strings.Trim(line[i+1:], "\"', \t")
			if worthMasking(name, setting) {
				p.lines = append(p.lines, setting)
			}
		}
	}
}

func (p *pieces) addFields(name string, value any) {
	switch value := value.(type) {
	case string:
		if value = strings.TrimSpace(value); worthMasking(name, value) {
			p.addValue(value)
		}
	case []any:
		for _, element := range value {
			p.addFields(name, element)
		}
	case map[string]any:
		for _, key := range slices.Sorted(maps.Keys(value)) {
			p.addFields(key, value[key])
		}
	}
}

// worthMasking reports whether a field's value is secret by its name or by its looks.
func worthMasking(name, value string) bool {
	name = strings.ToLower(name)
	for _, ending := range []string{"password", "passwd", "passphrase", "pass", "pwd", "pw", "secret", "token"} {
		if strings.HasSuffix(name, ending) && len(value) >= MinLength {
			return true
		}
	}
	return meaningful(value)
}

// meaningful reports whether piece would give something away, and is unlikely
// to be in a log for another reason.
func meaningful(piece string) bool {
	if strings.HasPrefix(piece, "-----") && strings.HasSuffix(piece, "-----") && !strings.Contains(piece, "\n") && strings.Count(piece, "-----") == 2 {
		return false // the first or last line of a PEM block
	}
	substance, words, afterLetter := 0, true, false
	for _, r := range piece {
		letter := unicode.IsLetter(r)
		if !unicode.IsSpace(r) && !strings.ContainsRune(`{}[]"',:.-_=`, r) {
			substance++
			words = words && letter && (!afterLetter || !unicode.IsUpper(r))
		}
		if substance >= minWords {
			return true
		}
		afterLetter = letter
	}
	return !words && substance >= minPiece
}
