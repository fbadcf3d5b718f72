package endpoint

import (
	"bufio"
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"encoding/xml"
	"errors"
	"fmt"
	"hash"
	"hash/crc32"
	"hash/crc64"
	"io"
	"net/http"
	"net/http/httputil"
	"net/textproto"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/broker/state"
)

// etag stands wherever S3 must send one. Pulumi does not compare them.
const etag = `"pillion"`

type errBadRequest string

func (e errBadRequest) Error() string { return string(e) }

// errAbsent is the one error that Pulumi may take for "there is no such file".
var errAbsent = errors.New("there is no such file")

// refuseS3 answers with an error as S3 spells them. The status is never 5xx,
// which Pulumi would try again: the store's own client has done that.
func (b *Backend) refuseS3(w http.ResponseWriter, err error) {
	status, code, message := http.StatusFailedDependency, "Refused", err.Error()
	switch {
	case errors.Is(err, errAbsent):
		status, code = http.StatusNotFound, "NoSuchKey"
	case errors.As(err, new(errBadRequest)):
		status, code = http.StatusBadRequest, "InvalidRequest"
	case errors.Is(err, state.ErrReadOnly):
		status, code = http.StatusForbidden, "AccessDenied"
	}
	if status != http.StatusNotFound {
		b.host.Fail(err)
	}
	// Some releases of Pulumi's S3 client take any error with this number in its text for a missing bucket.
	if strings.Contains(message, "301") {
		message = "Pillion gives the reason below"
	}
	w.WriteHeader(status)
	_ = writeXML(w, "Error", s3Reply{Code: code, Message: message})
}

type s3Reply struct {
	Code, Message, Key, ETag string `xml:",omitempty"`
	UploadID                 string `xml:"UploadId,omitempty"`
}

func writeXML(w http.ResponseWriter, element string, value any) error {
	return xml.NewEncoder(w).EncodeElement(value, xml.StartElement{Name: xml.Name{Local: element}})
}

// serveS3 answers a path-style request for resource, which is BUCKET or BUCKET/KEY.
func (b *Backend) serveS3(w http.ResponseWriter, r *http.Request, resource string) error {
	bucket, key, _ := strings.Cut(resource, "/")
	query := r.URL.Query()
	if bucket != Bucket {
		return errBadRequest("the only bucket is " + Bucket)
	}
	if key == "" && r.Method == http.MethodGet && query.Get("list-type") == "2" {
		return b.list(w, query)
	}
	f := b.fileAt(key)
	reading := r.Method == http.MethodGet || r.Method == http.MethodHead
	switch {
	case f == nil:
		return errBadRequest("Pillion does not know the file " + strconv.Quote(key[:min(len(key), 300)]) + "; this version of Pulumi may be too new for it")
	case reading:
		return serveFile(w, r, f)
	case b.opts.ReadOnly:
		return state.ErrReadOnly
	case query.Has("uploads") || query.Has("uploadId"):
		return b.uploads.serve(w, r, key, f)
	case r.Method == http.MethodDelete:
		if err := f.remove(); err != nil {
			return err
		}
		w.WriteHeader(http.StatusNoContent)
		return nil
	case r.Method != http.MethodPut:
		return errBadRequest("Pulumi makes no such request")
	case r.Header.Get("X-Amz-Copy-Source") != "":
		return b.copy(w, r.Header.Get("X-Amz-Copy-Source"), f)
	}
	content, err := readBody(r)
	if err != nil {
		return err
	}
	w.Header().Set("ETag", etag)
	return f.write(content)
}

func serveFile(w http.ResponseWriter, r *http.Request, f file) error {
	if r.Header.Get("Range") != "" {
		return errBadRequest("a file is served only whole")
	}
	content, err := f.read()
	// Pulumi takes tags that it cannot read for none: it would write over them, or leave the stack out of a listing.
	if t, ok := f.(tags); ok && err != nil && r.Method == http.MethodGet {
		return t.halt(err)
	}
	if err != nil || content == nil {
		return cmp.Or(err, errAbsent)
	}
	// With the length announced, a reply that is cut off cannot pass for a whole one.
	w.Header().Set("Content-Length", strconv.FormatInt(content.Size(), 10))
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Last-Modified", time.Now().UTC().Format(http.TimeFormat))
	w.Header().Set("ETag", etag)
	if r.Method == http.MethodHead {
		return nil
	}
	if c, ok := f.(checkpoint); ok { // Pulumi now works from the newest one
		c.served.Store(true)
		c.outdated.Store(false)
	}
	if _, err := content.WriteTo(w); err != nil {
		panic(http.ErrAbortHandler)
	}
	return nil
}

// copy writes the source's content anew, so that it is sealed under its new name.
func (b *Backend) copy(w http.ResponseWriter, source string, to file) error {
	source, err := url.PathUnescape(source)
	key, inBucket := strings.CutPrefix(strings.TrimPrefix(source, "/"), Bucket+"/")
	from := b.fileAt(key)
	if err != nil || !inBucket || from == nil {
		return errBadRequest("the source of the copy is not a file of Pulumi's")
	}
	content, err := from.read()
	if err != nil || content == nil {
		return cmp.Or(err, errAbsent)
	}
	if err := to.write(content); err != nil {
		return err
	}
	return writeXML(w, "CopyObjectResult", s3Reply{ETag: etag})
}

const maxTrailerSize = 4 << 10

// checksums holds the headers and trailers in which an SDK may send a body's checksum.
var checksums = map[string]func() hash.Hash{
	"X-Amz-Checksum-Crc32":     func() hash.Hash { return crc32.NewIEEE() },
	"X-Amz-Checksum-Crc32c":    func() hash.Hash { return crc32.New(crc32.MakeTable(crc32.Castagnoli)) },
	"X-Amz-Checksum-Crc64nvme": func() hash.Hash { return crc64.New(crc64.MakeTable(0x9a6c9329ac4bc9b5)) },
	"X-Amz-Checksum-Sha256":    sha256.New,
}

// readBody compresses an upload as it arrives, without any aws-chunked framing,
// and checks it against each length and checksum that came with it.
func readBody(r *http.Request) (*envelope.Content, error) {
	if r.ContentLength > envelope.MaxContentSize {
		return nil, fmt.Errorf("the upload is %w", envelope.ErrTooLarge)
	}
	payloadHash := r.Header.Get("X-Amz-Content-Sha256")
	chunked := strings.HasPrefix(payloadHash, "STREAMING-") || strings.Contains(r.Header.Get("Content-Encoding"), "aws-chunked")
	raw := bufio.NewReader(r.Body)
	var body io.Reader = raw
	if chunked {
		body = httputil.NewChunkedReader(raw)
	}
	sums := map[string]hash.Hash{}
	for name, newHash := range checksums {
		if r.Header.Get(name) != "" || strings.EqualFold(r.Header.Get("X-Amz-Trailer"), name) {
			sums[name] = newHash()
			body = io.TeeReader(body, sums[name])
		}
	}
	payload, hashed := sha256.New(), len(payloadHash) == 2*sha256.Size
	if hashed {
		body = io.TeeReader(body, payload)
	}
	content, err := envelope.ReadContent(body)
	if err != nil {
		return nil, errBadRequest("the upload was not received: " + err.Error())
	}

	whole := !hashed || strings.EqualFold(payloadHash, hex.EncodeToString(payload.Sum(nil)))
	var trailer textproto.MIMEHeader
	if chunked {
		// A trailer that is cut off or malformed lacks the checksum, and fails below.
		trailer, _ = textproto.NewReader(bufio.NewReader(io.LimitReader(raw, maxTrailerSize))).ReadMIMEHeader()
		length := r.Header.Get("X-Amz-Decoded-Content-Length")
		whole = whole && (length == "" || length == strconv.FormatInt(content.Size(), 10))
	}
	for name, sum := range sums {
		whole = whole && cmp.Or(r.Header.Get(name), trailer.Get(name)) == base64.StdEncoding.EncodeToString(sum.Sum(nil))
	}
	if !whole {
		return nil, errBadRequest("the upload does not match its checksum or length, so nothing was stored")
	}
	return content, nil
}
