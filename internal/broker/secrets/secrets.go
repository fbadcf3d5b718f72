// Package secrets reads the secrets that an environment names. No error from it holds a value.
package secrets

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/pillion-iac/pillion/internal/broker/config"
	"github.com/pillion-iac/pillion/internal/debuglog"
	"github.com/pillion-iac/pillion/internal/parallel"
	"github.com/pillion-iac/pillion/providers"
)

const (
	// maxVariable is the longest NAME=value that Linux passes to a program.
	maxVariable     = 131071
	maxFieldsListed = 30
)

// A Secret is a value that is ready for its delivery.
type Secret struct {
	Name   string
	As     config.Delivery
	Value  Value
	Leased bool // set for a value that stops working when the session ends
}

// Resolve reads the wanted secrets side by side, and returns them sorted by
// name. Each URL is read once, so fields of a dynamic secret belong together.
// The error names every secret that failed.
func Resolve(ctx context.Context, catalog providers.Catalog, wanted map[string]config.Secret) ([]Secret, error) {
	names := slices.Sorted(maps.Keys(wanted))
	defer debuglog.Step("read secrets", "names", names)()
	results := readAll(ctx, catalog, wanted)
	var secrets []Secret
	var failures []error
	for _, name := range names {
		url, field, _ := strings.Cut(wanted[name].From, "#")
		result, as := results[url], cmp.Or(wanted[name].As, config.AsVariable)
		value, err := extract(result, field)
		if err == nil {
			err = deliverable(name, as, value)
		}
		if err != nil {
			failures = append(failures, fmt.Errorf("secret %s: %w", name, err))
		}
		secrets = append(secrets, Secret{Name: name, As: as, Value: NewValue(value), Leased: result.Leased})
	}
	if len(failures) > 0 {
		return nil, errors.Join(failures...)
	}
	return secrets, nil
}

// readAll asks each source once, for all of its URLs.
func readAll(ctx context.Context, catalog providers.Catalog, wanted map[string]config.Secret) map[string]*providers.Secret {
	results := map[string]*providers.Secret{}
	byScheme := map[string][]string{}
	for _, secret := range wanted {
		if url, _, _ := strings.Cut(secret.From, "#"); results[url] == nil {
			results[url] = &providers.Secret{}
			byScheme[providers.Scheme(url)] = append(byScheme[providers.Scheme(url)], url)
		}
	}
	parallel.Each(slices.Collect(maps.Values(byScheme)), func(urls []string) {
		slices.Sort(urls)
		source, err := catalog.SecretSource(urls[0])
		read := slices.Repeat([]providers.Secret{{Err: err}}, len(urls))
		if err == nil {
			read = source.Read(ctx, urls)
		}
		for i, url := range urls {
			*results[url] = read[i]
		}
	})
	return results
}

// extract returns the whole result, or one field of it.
func extract(result *providers.Secret, field string) ([]byte, error) {
	switch {
	case result.Err != nil:
		return nil, result.Err
	case len(result.Value) > providers.MaxSecretSize:
		return nil, fmt.Errorf("%w: %d bytes, where the limit is %d", providers.ErrTooLarge, len(result.Value), providers.MaxSecretSize)
	case field == "":
		return result.Value, nil
	}
	var fields map[string]json.RawMessage
	// The decoder would replace bytes that are not UTF-8, and its errors quote the input.
	if !utf8.Valid(result.Value) || json.Unmarshal(bytes.TrimPrefix(result.Value, []byte("\ufeff")), &fields) != nil {
		return nil, errors.New("its value is not a JSON object, so it has no fields; remove the #FIELD to get all of it")
	}
	raw, ok := fields[field]
	switch {
	case !ok:
		names := slices.Sorted(maps.Keys(fields))
		if len(names) > maxFieldsListed {
			names = append(names[:maxFieldsListed], "...")
		}
		return nil, fmt.Errorf("it has no field %q; its fields are %q", field, names)
	case string(raw) == "null":
		return nil, fmt.Errorf("its field %q is null; give it a value", field)
	case raw[0] == '"':
		var text string
		err := json.Unmarshal(raw, &text)
		return []byte(text), err
	}
	var compact bytes.Buffer
	err := json.Compact(&compact, raw)
	return compact.Bytes(), err
}

// deliverable refuses a value that its delivery would damage.
func deliverable(name string, as config.Delivery, value []byte) error {
	var flaw string
	switch {
	case as != config.AsVariable && as != config.AsConfig:
		return nil
	case bytes.IndexByte(value, 0) >= 0:
		flaw = "has a NUL byte"
	case !utf8.Valid(value):
		flaw = "is not UTF-8 text"
	case as == config.AsVariable && len(name)+len("=")+len(value) > maxVariable:
		flaw = fmt.Sprintf("is longer, with its name, than %d bytes", maxVariable)
	default:
		return nil
	}
	return fmt.Errorf("its value %s, so it cannot be delivered as a %s value; write {from: URL, as: file} to get the path of a private file with the exact bytes", flaw, as)
}

const redacted = "[secret]"

// A Value holds secret bytes, and shows as [secret] in fmt, slog and JSON.
type Value struct {
	// fmt prints an unexported field without calling its methods, but cannot see into a function.
	reveal func() []byte
}

// NewValue wraps data, which it does not copy.
func NewValue(data []byte) Value { return Value{func() []byte { return data }} }

// Reveal returns the bytes, which the caller must not change.
func (v Value) Reveal() []byte {
	if v.reveal == nil {
		return nil
	}
	return v.reveal()
}

// Format hides the value from every verb.
func (Value) Format(out fmt.State, _ rune) { _, _ = io.WriteString(out, redacted) }

// MarshalText hides the value from slog, JSON and other encodings.
func (Value) MarshalText() ([]byte, error) { return []byte(redacted), nil }
