package pulumi

import "testing"

func TestWithBackendKeepsTheRest(t *testing.T) {
	const block = "backend:\n  url: \"s3://b\"\n"
	for before, after := range map[string]string{
		"name: a\n":                         "name: a\n" + block,
		"name: a":                           "name: a\n" + block,
		"backend: {url: x}\nname: a\n":      block + "name: a\n",
		"a:\n  backend: x\n":                "a:\n  backend: x\n" + block,
		"backend:\n\n  url: x\n\n# b\nb:\n": block + "\n# b\nb:\n",
		"name: a\r\nbackend:\r\n  url: x":   "name: a\r\nbackend:\r\n  url: \"s3://b\"\r\n",
	} {
		if got := withBackend(before, "s3://b"); got != after {
			t.Errorf("%q became %q, want %q", before, got, after)
		}
	}
}
