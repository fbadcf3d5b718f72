package endpoint

import (
	"crypto/rand"
	"encoding/xml"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"sync"

	"github.com/pillion-iac/pillion/envelope"
)

const (
	maxUploads = 8
	// maxParts is S3's own limit.
	maxParts = 10000
	// maxPartListSize bounds the request that completes an upload.
	maxPartListSize = 4 << 20
)

var errNoUpload = errBadRequest("there is no such upload")

// uploads holds the multipart uploads that are under way, compressed, in memory.
type uploads struct {
	mu   sync.Mutex
	open map[string]*upload
}

type upload struct {
	key   string
	parts map[int]*envelope.Content
	size  int64
}

func (u *uploads) serve(w http.ResponseWriter, r *http.Request, key string, f file) error {
	switch id := r.URL.Query().Get("uploadId"); {
	case r.Method == http.MethodPost && id == "":
		return u.start(w, key)
	case r.Method == http.MethodPut:
		w.Header().Set("ETag", etag)
		return u.addPart(r, id, key)
	case r.Method == http.MethodPost:
		content, err := u.complete(r, id, key)
		if err == nil {
			err = f.write(content)
		}
		if err != nil {
			return err
		}
		return writeXML(w, "CompleteMultipartUploadResult", s3Reply{Key: key, ETag: etag})
	case r.Method == http.MethodDelete:
		u.take(id)
		w.WriteHeader(http.StatusNoContent)
		return nil
	}
	return errBadRequest("Pulumi makes no such request")
}

func (u *uploads) start(w http.ResponseWriter, key string) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	if len(u.open) >= maxUploads {
		return errBadRequest(fmt.Sprintf("%d uploads are unfinished, which is the limit", maxUploads))
	}
	id := rand.Text()
	u.open[id] = &upload{key: key, parts: map[int]*envelope.Content{}}
	return writeXML(w, "InitiateMultipartUploadResult", s3Reply{Key: key, UploadID: id})
}

func (u *uploads) addPart(r *http.Request, id, key string) error {
	number, err := strconv.Atoi(r.URL.Query().Get("partNumber"))
	if err != nil || number < 1 || number > maxParts {
		return errBadRequest(fmt.Sprintf("parts are numbered from 1 to %d", maxParts))
	}
	content, err := readBody(r)
	if err != nil {
		return err
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	upload := u.open[id]
	if upload == nil || upload.key != key {
		return errNoUpload
	}
	size := upload.size + content.Size()
	if replaced := upload.parts[number]; replaced != nil {
		size -= replaced.Size()
	}
	if size > envelope.MaxContentSize {
		return fmt.Errorf("the upload is %w", envelope.ErrTooLarge)
	}
	upload.parts[number], upload.size = content, size
	return nil
}

// take ends an upload and returns it, or nil.
func (u *uploads) take(id string) *upload {
	u.mu.Lock()
	defer u.mu.Unlock()
	upload := u.open[id]
	delete(u.open, id)
	return upload
}

// complete joins the parts, of which none may be missing or left over.
func (u *uploads) complete(r *http.Request, id, key string) (*envelope.Content, error) {
	upload := u.take(id)
	if upload == nil || upload.key != key {
		return nil, errNoUpload
	}
	var list struct {
		Numbers []int `xml:"Part>PartNumber"`
	}
	errParts := errBadRequest("the list of parts is not what was uploaded, so nothing was stored")
	if xml.NewDecoder(io.LimitReader(r.Body, maxPartListSize)).Decode(&list) != nil || len(list.Numbers) != len(upload.parts) {
		return nil, errParts
	}
	parts := make([]io.Reader, len(list.Numbers))
	for i, number := range list.Numbers {
		if number != i+1 || upload.parts[number] == nil {
			return nil, errParts
		}
		parts[i] = upload.parts[number].Reader()
	}
	return envelope.ReadContent(io.MultiReader(parts...))
}
