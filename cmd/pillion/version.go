package main

import (
	"cmp"
	"crypto/fips140"
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// version is set by a release's linker flags.
var version string

type build struct {
	Version  string `json:"version"`
	Commit   string `json:"commit"`
	Modified bool   `json:"modified"` // the source differed from the commit
	Go       string `json:"go"`
	Platform string `json:"platform"`
	FIPS     bool   `json:"fips140"`
	PKCS11   bool   `json:"pkcs11"`
}

func thisBuild() build {
	b := build{Version: version, Go: runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH, FIPS: fips140.Enabled()}
	if info, ok := debug.ReadBuildInfo(); ok {
		settings := map[string]string{}
		for _, setting := range info.Settings {
			settings[setting.Key] = setting.Value
		}
		b.Version, b.Commit = cmp.Or(version, info.Main.Version), settings["vcs.revision"]
		b.Modified, b.PKCS11 = settings["vcs.modified"] == "true", settings["CGO_ENABLED"] == "1"
	}
	return b
}

func versionCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "version", Short: "Show how this pillion was built", Args: takes(0, 0)}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(*cobra.Command, []string) error {
		b := thisBuild()
		if *asJSON {
			return printJSON(b)
		}
		commit, fips, pkcs11 := cmp.Or(b.Commit, "unknown"), "off", "not built in"
		if b.Modified {
			commit += ", modified"
		}
		if b.FIPS {
			fips = "on"
		}
		if b.PKCS11 {
			pkcs11 = "built in"
		}
		_, err := fmt.Printf("pillion %s\nCommit:    %s\nGo:        %s %s\nFIPS 140:  %s\nPKCS#11:   %s\n", b.Version, commit, b.Go, b.Platform, fips, pkcs11)
		return err
	}
	return cmd
}
