package providers

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strings"
)

// A URL is SCHEME://NAME?OPTIONS, which names a store, a key or a secret.
type URL struct {
	// Scheme is in lower case.
	Scheme string
	// Name is unescaped. It is any text, so it can be an ARN or a path with {name}.
	Name    string
	Options map[string]string
}

// ParseURL takes raw apart. An option that is empty, repeated or not among
// knownOptions is an error, and the known option "*" admits any. No error
// repeats a part of raw, which may be a pasted secret.
func ParseURL(raw string, knownOptions ...string) (URL, error) {
	_, rest, _ := strings.Cut(raw, "://")
	escaped, query, _ := strings.Cut(rest, "?")
	if !IsURL(raw) || strings.Trim(escaped, "/") == "" {
		return URL{}, errors.New("the URL needs a scheme, :// and a name, on one line")
	}
	name, nameErr := url.PathUnescape(escaped)
	values, queryErr := url.ParseQuery(query)
	u := URL{Scheme: Scheme(raw), Name: name, Options: map[string]string{}}
	// Outside a file's path, a # is most likely a secret's #FIELD in the wrong place.
	if nameErr != nil || queryErr != nil || u.Scheme != "file" && strings.Contains(raw, "#") {
		return URL{}, errors.New("the URL has a stray %, ; or #; write them as %25, %3B and %23")
	}
	for option, given := range values {
		switch {
		case len(knownOptions) == 0:
			return URL{}, errors.New("the URL takes no options; write a ? in a name as %3F")
		case !slices.Contains(knownOptions, option) && !slices.Contains(knownOptions, "*"):
			return URL{}, errors.New("the URL has an unknown option; it takes only " + strings.Join(knownOptions, ", "))
		case len(given) > 1 || given[0] == "":
			return URL{}, errors.New("the URL has an empty or repeated option; give each exactly one value")
		}
		u.Options[option] = given[0]
	}
	return u, nil
}

// IsURL reports whether text is SCHEME://SOMETHING on one line. ParseURL checks the rest.
func IsURL(text string) bool {
	scheme, rest, _ := strings.Cut(text, "://")
	return IsName(scheme, "+") && rest != "" && !strings.ContainsAny(rest, "\r\n\t")
}

// Scheme returns the part of url before its first colon, in lower case.
func Scheme(url string) string {
	scheme, _, found := strings.Cut(url, ":")
	if !found {
		return ""
	}
	return strings.ToLower(scheme)
}

var nameEscapes = strings.NewReplacer("%", "%25", "?", "%3F", "#", "%23", " ", "%20", "\t", "%09", "\r", "%0D", "\n", "%0A")

// String spells the URL so that ParseURL gives it back. The options are sorted.
func (u URL) String() string {
	query := url.Values{}
	for option, value := range u.Options {
		query.Set(option, value)
	}
	return strings.TrimSuffix(u.Scheme+"://"+nameEscapes.Replace(u.Name)+"?"+query.Encode(), "?")
}

// Split returns the name up to its first slash, such as a bucket, and the rest without outer slashes.
func (u URL) Split() (first, path string) {
	first, path, _ = strings.Cut(u.Name, "/")
	return first, strings.Trim(path, "/")
}

// Bucket is Split for a store: the prefix is empty, or ends in a slash.
func (u URL) Bucket() (name, prefix string) {
	name, path := u.Split()
	return name, strings.TrimPrefix(path+"/", "/")
}

// Server returns the HOST:PORT that the name starts with, and whether it starts with one.
func (u URL) Server(defaultPort string) (address string, ok bool) {
	first, _ := u.Split()
	server, err := url.Parse("//" + nameEscapes.Replace(first))
	if err != nil || server.Hostname() == "" || server.User != nil {
		return "", false
	}
	return net.JoinHostPort(strings.ToLower(server.Hostname()), cmp.Or(server.Port(), defaultPort)), true
}

// A Form shows a person how to write one provider's URLs, as in s3://BUCKET/PREFIX.
type Form string

// Parse is ParseURL, with the form in its error.
func (f Form) Parse(raw string, knownOptions ...string) (URL, error) {
	u, err := ParseURL(raw, knownOptions...)
	if err != nil {
		return URL{}, f.Refuse(err.Error())
	}
	return u, nil
}

func (f Form) Refuse(reason string) error { return fmt.Errorf("%s; the form is %s", reason, f) }

// IsName reports whether text is not empty, and has only ASCII letters, digits and the marks in extra.
func IsName(text, extra string) bool {
	const alphanumeric = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
	return text != "" && strings.Trim(text, alphanumeric+extra) == ""
}

// IsPlainPath reports whether no server would resolve path to another: no part is empty, . or ..
func IsPlainPath(path string) bool {
	return !slices.ContainsFunc(strings.Split(path, "/"), func(part string) bool { return part == "" || part == "." || part == ".." })
}

// BaseURL checks the HTTP address of a service, which setting gives, and returns it without a final slash.
func BaseURL(setting, address string) (string, error) {
	u, err := url.Parse(address)
	if err != nil || u.Scheme != "https" && u.Scheme != "http" || u.Host == "" || u.User != nil || strings.ContainsAny(address, "?#") {
		return "", fmt.Errorf("%s must look like https://HOST or https://HOST/PATH, with no user or password", setting)
	}
	if err := requireTLS(u); err != nil {
		return "", fmt.Errorf("%s: %w", setting, err)
	}
	return strings.TrimRight(address, "/"), nil
}
