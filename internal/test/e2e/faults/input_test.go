package faults

import (
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/pillion-iac/pillion/internal/test/e2e"
)

func utf16(text string) string {
	encoded, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
	return encoded
}

func TestStateAsPeopleSaveIt(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "")
	clean := strings.ReplaceAll(e2e.State("kept", 1, "café"), ",", ",\n")
	windows := strings.ReplaceAll(clean, "\n", "\r\n")
	for saved, stored := range map[string]string{"\ufeff" + clean: clean, utf16(windows): windows, "\n" + clean + "\n": "\n" + clean + "\n"} {
		p.Pipe(saved, "state", "push", "dev", "root", "-").OK()
		p.Run("state", "pull", "dev", "root").OK().Prints(stored)
	}
	for saved, cause := range map[string]string{
		"":                          "it is empty",
		"```json\n" + clean + "```": "not a JSON object",
		clean[:len(clean)/2]:        "not a Terraform state",
		clean + clean:               "something follows",
		strings.Replace(clean, `"serial":1`, `"serial":"1"`, 1): `"serial" is not valid`,
	} {
		p.Pipe(saved, "state", "push", "dev", "root", "-", "--force").Exits(1).Says(cause)
	}
}

func TestSecretAsPeopleSaveIt(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "")
	for _, secret := range []struct{ saved, stored, note string }{
		{"\ufeffpässword\r\n\r\n", "pässword", ""},
		{"pässword \n", "pässword ", "blank space"},
		{"pässword\n  \n", "pässword\n  \n", "blank space"},
		{utf16("pässword\r\n"), utf16("pässword\r\n"), "UTF-16"},
		{"line one\r\nline two\r\n", "line one\r\nline two\r\n", ""},
	} {
		result := p.Pipe(secret.saved, "secret", "set", "dev", "name").OK().Says(secret.note)
		if secret.note == "" {
			result.Lacks("the value")
		}
		p.Run("secret", "get", "dev", "name").OK().Prints(secret.stored)
	}
}
