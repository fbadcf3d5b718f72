package bench

import (
	"bytes"
	"cmp"
	"crypto/cipher"
	"crypto/rand"
	"encoding/json"
	"encoding/xml"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/pillion-iac/pillion/internal/test/rig"
	"github.com/pillion-iac/pillion/providers"
)

const (
	bucketName = "bench"
	kmsAlias   = "alias/bench"
	kmsKeyARN  = "arn:aws:kms:us-east-1:111122223333:key/00000000-0000-4000-8000-000000000000"
	pageSize   = 1000
)

// An amazon serves one S3 bucket and one KMS key from memory. An emulator would
// take more of the processor than the programs that are being timed. It checks no signature.
type amazon struct {
	bucket
	url string
	key cipher.AEAD

	partsMu sync.Mutex
	// parts holds those of each multipart upload, by number.
	parts map[string]map[int][]byte
}

func newAmazon(t testing.TB) *amazon {
	a := &amazon{bucket: bucket{objects: map[string]object{}}, key: rig.NewCipher(), parts: map[string]map[int][]byte{}}
	server := httptest.NewServer(a)
	t.Cleanup(server.Close)
	a.url = server.URL
	return a
}

func (a *amazon) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, err := providers.ReadObject(r.Body, r.ContentLength, 1<<30)
	name, key, _ := strings.Cut(r.URL.Path[1:], "/")
	query := r.URL.Query()
	switch action, isKMS := strings.CutPrefix(r.Header.Get("X-Amz-Target"), "TrentService."); {
	case err != nil:
		refuse(w, http.StatusBadRequest, "IncompleteBody")
	case isKMS:
		a.kms(w, action, body)
	case name != bucketName:
		refuse(w, http.StatusNotFound, "NoSuchBucket")
	case key == "":
		a.list(w, query)
	case query.Has("uploads") || query.Has("uploadId"):
		a.multipart(w, r, key, body)
	case r.Method == http.MethodPut:
		a.put(w, r, key, body)
	case r.Method == http.MethodDelete:
		_ = a.Delete(r.Context(), key)
		w.WriteHeader(http.StatusNoContent)
	default:
		a.get(w, r, key)
	}
}

func refuse(w http.ResponseWriter, status int, code string) {
	w.WriteHeader(status)
	fmt.Fprintf(w, "<Error><Code>%s</Code></Error>", code)
}

// get also serves HEAD and ranges.
func (a *amazon) get(w http.ResponseWriter, r *http.Request, key string) {
	found, ok := a.lookup(key)
	if !ok {
		refuse(w, http.StatusNotFound, "NoSuchKey")
		return
	}
	w.Header().Set("ETag", found.tag)
	w.Header().Set("Content-Type", "application/octet-stream")
	http.ServeContent(w, r, "", found.modified, bytes.NewReader(found.data))
}

func (a *amazon) put(w http.ResponseWriter, r *http.Request, key string, body []byte) {
	source, _ := url.PathUnescape(r.Header.Get("X-Amz-Copy-Source"))
	if source != "" {
		original, ok := a.lookup(strings.TrimPrefix(source, bucketName+"/"))
		if !ok {
			refuse(w, http.StatusNotFound, "NoSuchKey")
			return
		}
		body = original.data
	}
	condition := cmp.Or(r.Header.Get("If-Match"), unconditional)
	if r.Header.Get("If-None-Match") == "*" {
		condition = providers.Absent
	}
	tag, err := a.Put(r.Context(), key, body, condition)
	if err != nil {
		refuse(w, http.StatusPreconditionFailed, "PreconditionFailed")
		return
	}
	w.Header().Set("ETag", tag)
	if source != "" || r.Method == http.MethodPost {
		fmt.Fprintf(w, "<Result><ETag>%s</ETag></Result>", tag)
	}
}

func (a *amazon) multipart(w http.ResponseWriter, r *http.Request, key string, body []byte) {
	a.partsMu.Lock()
	defer a.partsMu.Unlock()
	id := r.URL.Query().Get("uploadId")
	switch parts := a.parts[id]; {
	case id == "":
		id = rand.Text()
		a.parts[id] = map[int][]byte{}
		fmt.Fprintf(w, "<InitiateMultipartUploadResult><UploadId>%s</UploadId></InitiateMultipartUploadResult>", id)
	case parts == nil:
		refuse(w, http.StatusNotFound, "NoSuchUpload")
	case r.Method == http.MethodPut:
		number, _ := strconv.Atoi(r.URL.Query().Get("partNumber"))
		parts[number] = body
		w.Header().Set("ETag", fmt.Sprintf(`"%d"`, number))
	case r.Method == http.MethodPost:
		var ordered [][]byte
		for _, number := range slices.Sorted(maps.Keys(parts)) {
			ordered = append(ordered, parts[number])
		}
		a.put(w, r, key, slices.Concat(ordered...))
		fallthrough
	default:
		delete(a.parts, id)
	}
}

func (a *amazon) list(w http.ResponseWriter, query url.Values) {
	type entry struct {
		Key, ETag    string
		Size         int
		LastModified time.Time
	}
	type folder struct{ Prefix string }
	var page struct {
		XMLName               xml.Name `xml:"ListBucketResult"`
		Contents              []entry
		CommonPrefixes        []folder
		IsTruncated           bool
		NextContinuationToken string `xml:",omitempty"`
	}
	prefix, delimiter := query.Get("prefix"), query.Get("delimiter")
	a.scan(prefix, query.Get("continuation-token"), func(key string, o object) bool {
		name, _, nested := strings.Cut(key[len(prefix):], delimiter)
		within := folder{prefix + name + delimiter}
		switch nested = nested && delimiter != ""; {
		case nested && slices.Contains(page.CommonPrefixes, within):
		case len(page.Contents)+len(page.CommonPrefixes) == pageSize:
			page.IsTruncated, page.NextContinuationToken = true, key
		case nested:
			page.CommonPrefixes = append(page.CommonPrefixes, within)
		default:
			page.Contents = append(page.Contents, entry{key, o.tag, len(o.data), o.modified})
		}
		return !page.IsTruncated
	})
	_ = xml.NewEncoder(w).Encode(page)
}

func (a *amazon) kms(w http.ResponseWriter, action string, body []byte) {
	var call struct {
		Plaintext, CiphertextBlob []byte
		EncryptionContext         map[string]string
	}
	err := json.Unmarshal(body, &call)
	context := fmt.Append(nil, call.EncryptionContext)
	switch action {
	case "GenerateDataKey":
		call.Plaintext = make([]byte, 32)
		rand.Read(call.Plaintext)
		fallthrough
	case "Encrypt":
		call.CiphertextBlob = a.key.Seal(nil, nil, call.Plaintext, context)
	default:
		call.Plaintext, err = a.key.Open(nil, nil, call.CiphertextBlob, context)
	}
	if err != nil {
		http.Error(w, `{"__type":"InvalidCiphertextException"}`, http.StatusBadRequest)
		return
	}
	rig.WriteJSON(w, map[string]any{"KeyId": kmsKeyARN, "Plaintext": call.Plaintext, "CiphertextBlob": call.CiphertextBlob})
}
