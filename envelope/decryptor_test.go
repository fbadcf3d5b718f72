package envelope_test

// This file follows docs/format.md, and uses none of Pillion's code. When it
// fails, the format or the document has changed; fix those, not this.

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"

	"github.com/pillion-iac/pillion/internal/test/must"
)

type documentedHeader struct {
	Context struct{ Environment, Kind, Name, Version string }
	Salt    []byte
	DataKey struct {
		Number     int
		Commitment []byte
		Wraps      []struct {
			Key  string
			Data []byte
		}
	} `json:"data_key"`
}

// decrypt opens an object with the text of a key file, and names the outcome as the index does.
func decrypt(object, keyFile []byte) (content []byte, outcome string) {
	if !bytes.HasPrefix(object, []byte("PILLION")) {
		return nil, "not-sealed"
	}
	if len(object) < 12 || object[7] != 1 {
		return nil, "damaged"
	}
	length := int(binary.BigEndian.Uint32(object[8:]))
	var header documentedHeader
	if length > 262_144 || 12+length > len(object) || json.Unmarshal(object[12:12+length], &header) != nil {
		return nil, "damaged"
	}
	word := regexp.MustCompile(`^[!-~]{0,128}$`)
	context, wraps := header.Context, header.DataKey.Wraps
	if len(header.Salt) != 32 || len(wraps) < 1 || len(wraps) > 32 || !word.MatchString(context.Environment) || !word.MatchString(context.Kind) {
		return nil, "damaged"
	}

	binding := fmt.Sprintf("pillion/1/%s/%d", context.Environment, header.DataKey.Number)
	var dataKey []byte
	for _, wrap := range wraps {
		if strings.HasPrefix(wrap.Key, "file://") && dataKey == nil {
			dataKey, _ = openGCM(must.Get(base64.StdEncoding.DecodeString(string(keyFile))), wrap.Data, []byte(binding))
		}
	}
	if dataKey == nil {
		return nil, "wrong-key"
	}
	if !bytes.Equal(must.Get(hkdf.Key(sha256.New, dataKey, nil, "commitment "+binding, 32)), header.DataKey.Commitment) {
		return nil, "damaged"
	}

	info := []byte("object ")
	for _, field := range []string{context.Environment, context.Kind, context.Name, context.Version} {
		info = append(binary.BigEndian.AppendUint32(info, uint32(len(field))), field...)
	}
	objectKey := must.Get(hkdf.Key(sha256.New, dataKey, header.Salt, string(info), 32))
	content, ok := decryptFrames(object[12+length:], objectKey, sha256.Sum256(object[:12+length]))
	if !ok {
		return nil, "damaged"
	}
	return content, "opens"
}

func decryptFrames(rest, objectKey []byte, headHash [32]byte) (content []byte, ok bool) {
	decoder := must.Get(zstd.NewReader(nil, zstd.WithDecoderMaxMemory(8<<20)))
	defer decoder.Close()
	for index, last := uint32(0), byte(0); last == 0; index++ {
		if len(rest) < 8 || int(binary.BigEndian.Uint32(rest[4:])) > len(rest)-8 {
			return nil, false
		}
		size, end := binary.BigEndian.Uint32(rest), 8+binary.BigEndian.Uint32(rest[4:])
		sealed := rest[8:end]
		if rest = rest[end:]; len(rest) == 0 {
			last = 1
		}
		if size > 4_194_304 || size < 65_536 && last == 0 || int64(len(content))+int64(size) > 2_147_483_648 {
			return nil, false
		}
		additional := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(headHash[:], index), size)
		compressed, ok := openGCM(objectKey, sealed, append(additional, last))
		if !ok {
			return nil, false
		}
		plain, err := decoder.DecodeAll(compressed, nil)
		if err != nil || len(plain) != int(size) {
			return nil, false
		}
		content = append(content, plain...)
	}
	return content, true
}

// openGCM takes a nonce, a ciphertext and a tag, one after another.
func openGCM(key, sealed, additional []byte) ([]byte, bool) {
	if len(sealed) < 28 {
		return nil, false
	}
	plain, err := must.Get(cipher.NewGCM(must.Get(aes.NewCipher(key)))).Open(nil, sealed[:12], sealed[12:], additional)
	return plain, err == nil
}

type vectorIndex struct {
	KeyFile              string `json:"key_file"`
	Identity, Passphrase string
	Vectors              []struct{ File, Outcome, SHA256 string }
}

func readVector(name string) []byte { return must.Get(os.ReadFile(filepath.Join("testdata", name))) }

func readIndex() (index vectorIndex) {
	if err := json.Unmarshal(readVector("index.json"), &index); err != nil {
		panic(err)
	}
	return index
}

func checkVectors(t *testing.T, open func(sealed []byte) (content []byte, outcome string)) {
	for _, vector := range readIndex().Vectors {
		t.Run(vector.File, func(t *testing.T) {
			content, outcome := open(readVector(vector.File))
			if outcome != vector.Outcome {
				t.Fatalf("got %s, want %s", outcome, vector.Outcome)
			}
			if sum := fmt.Sprintf("%x", sha256.Sum256(content)); outcome == "opens" && sum != vector.SHA256 {
				t.Fatalf("the content's SHA-256 is %s", sum)
			}
		})
	}
}

func TestIndependentDecryptor(t *testing.T) {
	keyFile := readVector(readIndex().KeyFile)
	checkVectors(t, func(sealed []byte) ([]byte, string) { return decrypt(sealed, keyFile) })
}
