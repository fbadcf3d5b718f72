package providers

import (
	"errors"
	"reflect"
	"strings"
	"testing"

	"github.com/pillion-iac/pillion/internal/test/must"
)

func TestParseURL(t *testing.T) {
	none := map[string]string{}
	for raw, want := range map[string]URL{
		"S3://b/a%20b/?known=x%26y":            {"s3", "b/a b/", map[string]string{"known": "x&y"}},
		"awssm://arn:aws:sm:eu:1:secret:me@co": {"awssm", "arn:aws:sm:eu:1:secret:me@co", none},
		"gs://old/{name}/c++":                  {"gs", "old/{name}/c++", none},
		"file:///home/C#/100%25":               {"file", "/home/C#/100%", none},
	} {
		if got, err := ParseURL(raw, "known"); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %#v, %v", raw, got, err)
		}
	}
}

func TestBadURLsAreNotRepeated(t *testing.T) {
	for raw, cause := range map[string]string{
		"tangerine": "a name", "gs:tangerine": "a name", "gs:///?known=tangerine": "a name", "gs://b\ntangerine": "one line",
		"gs://b/%zztangerine": "%25", "gs://b#tangerine": "%23", "gs://b?known=1;tangerine": "%3B",
		"gs://b?tangerine=1": "takes only known", "gs://b?known=tangerine&known=2": "one value", "gs://tangerine?known=": "one value",
	} {
		_, err := ParseURL(raw, "known")
		if err == nil || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "tangerine") {
			t.Errorf("%q: got %v, want %q", raw, err, cause)
		}
	}
}

func TestStringSortsOptionsAndKeepsNamesReadable(t *testing.T) {
	const want = "s3://b/{name}/a%20b%3F?a=1&z=http%3A%2F%2Fh"
	if got := must.Get(ParseURL("S3://b/{name}/a b%3f?z=http://h&a=1", "*")).String(); got != want {
		t.Errorf("got %s", got)
	}
}

func FuzzURLParsesBack(f *testing.F) {
	f.Add("b/{name}", "region", "eu")
	f.Add("%41 ?#+;\n\xff", "a=&", "#%;+ ?")
	f.Fuzz(func(t *testing.T, name, option, value string) {
		if strings.Trim(name, "/") == "" || value == "" {
			return
		}
		want := URL{"s3", name, map[string]string{option: value}}
		if got, err := ParseURL(want.String(), "*"); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s gave %#v, %v", want, got, err)
		}
	})
}

func TestPartsOfAName(t *testing.T) {
	for name, want := range map[string]string{"b": "", "b/": "", "b/a": "a/", "b//a/c/": "a/c/"} {
		if bucket, prefix := (URL{Name: name}).Bucket(); bucket != "b" || prefix != want {
			t.Errorf("%s: got %q and %q", name, bucket, prefix)
		}
	}
	for name, want := range map[string]string{"Host/a": "host:1", "[::1]:2": "[::1]:2", "me:pw@host": "", "host:pw": "", "a?b": "", "/a": ""} {
		if address, ok := (URL{Name: name}).Server("1"); address != want || ok != (want != "") {
			t.Errorf("%s: got %q, %v", name, address, ok)
		}
	}
}

func TestBaseURL(t *testing.T) {
	if got := must.Get(BaseURL("SETTING", "http://127.0.0.1:1/a/")); got != "http://127.0.0.1:1/a" {
		t.Errorf("got %s", got)
	}
	if _, err := BaseURL("SETTING", "http://storage.example"); !errors.Is(err, ErrPlainHTTP) {
		t.Errorf("plain HTTP gave %v", err)
	}
	for _, address := range []string{"https://h/?sig=tangerine", "https://u:tangerine@h", "ftp://localhost/tangerine"} {
		if _, err := BaseURL("SETTING", address); err == nil || strings.Contains(err.Error(), "tangerine") {
			t.Errorf("%s gave %v", address, err)
		}
	}
}
