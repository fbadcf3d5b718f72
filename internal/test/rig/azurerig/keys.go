package azurerig

import (
	"context"
	"crypto"
	"crypto/cipher"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"math/big"
	"net/http"
	"slices"

	azfake "github.com/Azure/azure-sdk-for-go/sdk/azcore/fake"
	"github.com/Azure/azure-sdk-for-go/sdk/security/keyvault/azkeys"

	"github.com/pillion-iac/pillion/internal/test/rig"
)

// A keyVersion holds either an RSA key or an AES key.
type keyVersion struct {
	id       string
	kid      *azkeys.ID
	rsa      *rsa.PrivateKey
	aes      cipher.AEAD
	disabled bool
}

// RSAKey creates an RSA key, or a new version of one, and returns its URL.
func (v *KeyVault) RSAKey(name string) string { return v.create(name, true) }

// AESKey creates an AES key as Managed HSM has them, or a new version of one, and returns its URL.
func (v *KeyVault) AESKey(name string) string { return v.create(name, false) }

func (v *KeyVault) create(name string, isRSA bool) string {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.addVersion(name, isRSA)
	return "azurekeyvault://" + v.Host + "/keys/" + name
}

func (v *KeyVault) addVersion(name string, isRSA bool) *keyVersion {
	key := &keyVersion{id: hex.EncodeToString([]byte(rand.Text()[:16]))}
	key.kid = new(azkeys.ID("https://" + v.Host + "/keys/" + name + "/" + key.id))
	if isRSA {
		var err error
		if key.rsa, err = rsa.GenerateKey(rand.Reader, 2048); err != nil {
			panic(err)
		}
	} else {
		key.aes = rig.NewCipher()
	}
	v.keys[name] = append(v.keys[name], key)
	return key
}

// Versions lists a key's versions, oldest first.
func (v *KeyVault) Versions(name string) (ids []string) {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, key := range v.keys[name] {
		ids = append(ids, key.id)
	}
	return ids
}

// SetEnabled enables or disables a version.
func (v *KeyVault) SetEnabled(name, version string, enabled bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.find(name, version).disabled = !enabled
}

// PublicKey returns the public half of an RSA key's newest version.
func (v *KeyVault) PublicKey(name string) *rsa.PublicKey {
	v.mu.Lock()
	defer v.mu.Unlock()
	return &v.find(name, "").rsa.PublicKey
}

func (v *KeyVault) find(name, version string) *keyVersion {
	for _, key := range slices.Backward(v.keys[name]) {
		if version == "" || version == key.id {
			return key
		}
	}
	return nil
}

// using answers with the result of an operation on a key version.
func using[T any](key *keyVersion, operation func(*keyVersion) (T, error)) (resp azfake.Responder[T], refusal azfake.ErrorResponder) {
	if key == nil {
		refusal.SetResponseError(http.StatusNotFound, "KeyNotFound")
	} else if key.disabled {
		refusal.SetResponseError(http.StatusForbidden, "KeyDisabled")
	} else if result, err := operation(key); err != nil {
		refusal.SetResponseError(http.StatusBadRequest, "BadParameter")
	} else {
		resp.SetResponse(http.StatusOK, result, nil)
	}
	return resp, refusal
}

var errAlgorithm = errors.New("the algorithm does not suit the key")

func (k *keyVersion) bundle() azkeys.KeyBundle {
	if k.rsa == nil {
		return azkeys.KeyBundle{Key: &azkeys.JSONWebKey{KID: k.kid, Kty: new(azkeys.KeyTypeOctHSM)}}
	}
	return azkeys.KeyBundle{Key: &azkeys.JSONWebKey{KID: k.kid, Kty: new(azkeys.KeyTypeRSA), N: k.rsa.N.Bytes(), E: big.NewInt(int64(k.rsa.E)).Bytes()}}
}

func (v *KeyVault) getKey(_ context.Context, name, version string, _ *azkeys.GetKeyOptions) (azfake.Responder[azkeys.GetKeyResponse], azfake.ErrorResponder) {
	return using(v.find(name, version), func(k *keyVersion) (azkeys.GetKeyResponse, error) {
		return azkeys.GetKeyResponse{KeyBundle: k.bundle()}, nil
	})
}

func (v *KeyVault) rotateKey(_ context.Context, name string, _ *azkeys.RotateKeyOptions) (azfake.Responder[azkeys.RotateKeyResponse], azfake.ErrorResponder) {
	return using(v.find(name, ""), func(k *keyVersion) (azkeys.RotateKeyResponse, error) {
		return azkeys.RotateKeyResponse{KeyBundle: v.addVersion(name, k.rsa != nil).bundle()}, nil
	})
}

func (v *KeyVault) wrapKey(_ context.Context, name, version string, p azkeys.KeyOperationParameters, _ *azkeys.WrapKeyOptions) (azfake.Responder[azkeys.WrapKeyResponse], azfake.ErrorResponder) {
	return using(v.find(name, version), func(k *keyVersion) (reply azkeys.WrapKeyResponse, err error) {
		if k.rsa == nil || *p.Algorithm != azkeys.EncryptionAlgorithmRSAOAEP256 {
			return reply, errAlgorithm
		}
		reply.KID = k.kid
		reply.Result, err = rsa.EncryptOAEP(sha256.New(), rand.Reader, &k.rsa.PublicKey, p.Value, nil)
		return reply, err
	})
}

func (v *KeyVault) unwrapKey(_ context.Context, name, version string, p azkeys.KeyOperationParameters, _ *azkeys.UnwrapKeyOptions) (azfake.Responder[azkeys.UnwrapKeyResponse], azfake.ErrorResponder) {
	return using(v.find(name, version), func(k *keyVersion) (reply azkeys.UnwrapKeyResponse, err error) {
		if k.rsa == nil || *p.Algorithm != azkeys.EncryptionAlgorithmRSAOAEP256 {
			return reply, errAlgorithm
		}
		reply.Result, err = rsa.DecryptOAEP(sha256.New(), nil, k.rsa, p.Value, nil)
		return reply, err
	})
}

func (v *KeyVault) sign(_ context.Context, name, version string, p azkeys.SignParameters, _ *azkeys.SignOptions) (azfake.Responder[azkeys.SignResponse], azfake.ErrorResponder) {
	return using(v.find(name, version), func(k *keyVersion) (reply azkeys.SignResponse, err error) {
		if k.rsa == nil || *p.Algorithm != azkeys.SignatureAlgorithmPS256 {
			return reply, errAlgorithm
		}
		reply.Result, err = rsa.SignPSS(rand.Reader, k.rsa, crypto.SHA256, p.Value, &rsa.PSSOptions{SaltLength: rsa.PSSSaltLengthEqualsHash})
		return reply, err
	})
}

func (v *KeyVault) encrypt(_ context.Context, name, version string, p azkeys.KeyOperationParameters, _ *azkeys.EncryptOptions) (azfake.Responder[azkeys.EncryptResponse], azfake.ErrorResponder) {
	return using(v.find(name, version), func(k *keyVersion) (reply azkeys.EncryptResponse, err error) {
		if k.aes == nil || *p.Algorithm != azkeys.EncryptionAlgorithmA256GCM || p.IV != nil {
			return reply, errAlgorithm
		}
		sealed := k.aes.Seal(nil, nil, p.Value, p.AdditionalAuthenticatedData)
		reply.KID, reply.IV, reply.Result, reply.AuthenticationTag = k.kid, sealed[:12], sealed[12:len(sealed)-16], sealed[len(sealed)-16:]
		return reply, nil
	})
}

func (v *KeyVault) decrypt(_ context.Context, name, version string, p azkeys.KeyOperationParameters, _ *azkeys.DecryptOptions) (azfake.Responder[azkeys.DecryptResponse], azfake.ErrorResponder) {
	return using(v.find(name, version), func(k *keyVersion) (reply azkeys.DecryptResponse, err error) {
		if k.aes == nil || *p.Algorithm != azkeys.EncryptionAlgorithmA256GCM {
			return reply, errAlgorithm
		}
		reply.Result, err = k.aes.Open(nil, nil, slices.Concat(p.IV, p.Value, p.AuthenticationTag), p.AdditionalAuthenticatedData)
		return reply, err
	})
}
