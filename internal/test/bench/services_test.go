package bench

import (
	"fmt"
	"testing"
	"time"

	"github.com/pillion-iac/pillion/internal/test/rig"
	"github.com/pillion-iac/pillion/internal/test/rig/azurerig"
	"github.com/pillion-iac/pillion/internal/test/rig/gcprig"
)

// A service is a store or a key service, and what stands in for it.
type service struct {
	name, label string
	// start returns the lab that reaches it, its URL, and any further settings of the environment.
	start func(l lab) (_ lab, url string, settings []string)
}

func builtIn(url string) func(lab) (lab, string, []string) {
	return func(l lab) (lab, string, []string) { return l, url, nil }
}

func (l lab) onGoogle() (lab, *gcprig.Google) {
	google := gcprig.NewGoogle(l.b, rig.NewIssuer(l.b))
	token := google.Mint("bench", time.Now().Add(time.Hour))
	return l.reaching(google.Env(), map[string]string{"GOOGLE_OAUTH_ACCESS_TOKEN": token}), google
}

var stores = []service{
	{"directory", "a directory", builtIn(inDirectory)},
	{"s3", "S3 (stub)", builtIn(inS3)},
	{"azblob", "Azure Blob Storage (Azurite)", func(l lab) (lab, string, []string) {
		azurite := azurerig.NewAzurite(l.b)
		return l.reaching(azurite.Env(), map[string]string{"AZURE_STORAGE_KEY": azurite.Key}), azurite.Container(l.b), nil
	}},
	{"gcs", "Cloud Storage (fake-gcs-server)", func(l lab) (lab, string, []string) {
		l, google := l.onGoogle()
		gcs := gcprig.NewGCS(l.b, google)
		return l.reaching(gcs.Env()), gcs.Bucket(l.b), nil
	}},
	{"dynamodb", "S3 (stub), with heads in DynamoDB (moto)", func(l lab) (lab, string, []string) {
		moto := rig.NewMoto(l.b)
		moto.Table(l.b, "locks")
		return l.reaching(map[string]string{"AWS_ENDPOINT_URL_DYNAMODB": moto.URL}), inS3, []string{"locks: dynamodb://locks"}
	}},
	{"redis", "S3 (stub), with heads in Redis", func(l lab) (lab, string, []string) {
		redis := rig.NewRedis(l.b)
		return l.with(redis.Env()), inS3, []string{"locks: " + l.link.across(l.b, redis.URL)}
	}},
}

var keys = []service{
	{"file", "a key file", builtIn("file://other.key")},
	{"passphrase", "a passphrase", func(l lab) (lab, string, []string) {
		return l.with(map[string]string{"PASSPHRASE": "a passphrase for the benchmark"}), "passphrase://PASSPHRASE", nil
	}},
	{"awskms", "AWS KMS (stub)", builtIn(underKMS)},
	{"transit", "Vault Transit", func(l lab) (lab, string, []string) {
		vault := rig.NewVault(l.b)
		return l.reaching(vault.Env()), vault.TransitKey(l.b, "bench"), nil
	}},
	{"keyvault", "Azure Key Vault (stub), after a login", func(l lab) (lab, string, []string) {
		issuer := rig.NewIssuer(l.b)
		entra := azurerig.NewEntra(l.b, issuer)
		key := azurerig.NewKeyVault(l.b, entra).RSAKey("bench")
		return l.reaching(entra.Env(), issuer.GitHubEnv()), l.link.across(l.b, key), []string{
			"azure: " + entra.YAML(), fmt.Sprintf("allow: [{access: write, issuer: %q, claims: {repository: acme/infra}}]", issuer.URL),
		}
	}},
	{"gcpkms", "Cloud KMS (stub)", func(l lab) (lab, string, []string) {
		l, google := l.onGoogle()
		return l, google.Key("bench"), nil
	}},
	{"pkcs11", "PKCS#11 (SoftHSM, with no link)", func(l lab) (lab, string, []string) {
		hsm := rig.NewSoftHSM(l.b)
		return l.with(hsm.Env()), hsm.NewKey(l.b, "bench"), nil
	}},
	{"kmip", "KMIP (PyKMIP)", func(l lab) (lab, string, []string) {
		return l, l.link.across(l.b, rig.NewKMIP(l.b).NewKey(l.b)), nil
	}},
}

func wideStores(b *testing.B) {
	for _, store := range stores {
		b.Run(store.name, tenfold(sized(2*mb, 100*kb), byteSize, func(s *scale, l lab, size int) {
			l, url, settings := store.start(l.withStandIn())
			l.create(url, underKMS, settings...)
			push := under("terraform", "state", "push", l.stateFile(size, 1))
			l.do(push...)
			s.measure(l, "a run that locks, reads and writes: "+store.label, 3, push...)
		}))
	}
}

func wideKeys(b *testing.B) {
	for _, key := range keys {
		b.Run(key.name, tenfold(sized(30, 2), counted("states"), func(s *scale, l lab, count int) {
			l, url, settings := key.start(l)
			l.fillDirectory(count, smallState, url, settings...)
			s.measure(l, "`state pull` from a directory: "+key.label, 3, pillion("state pull", unitName(0))...)
			s.measure(l, "`rotate` in a directory: "+key.label, 3, pillion("rotate")...)
		}))
	}
}
