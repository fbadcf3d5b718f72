package endpoint

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/xml"
	"fmt"
	"hash/crc32"
	"strings"
	"testing"

	"github.com/pillion-iac/pillion/internal/broker/state"
)

func crc32Of(text string) string {
	sum := crc32.NewIEEE()
	sum.Write([]byte(text))
	return base64.StdEncoding.EncodeToString(sum.Sum(nil))
}

// framed spells text as aws-chunked, in two chunks, with a trailer.
func framed(text, checksum string) string {
	return fmt.Sprintf("5;chunk-signature=0a\r\n%s\r\n%x\r\n%s\r\n0\r\nx-amz-checksum-crc32:%s\r\n\r\n", text[:5], len(text)-5, text[5:], checksum)
}

func framedHeaders(size int) []string {
	return []string{
		"Content-Encoding", "aws-chunked", "X-Amz-Content-Sha256", "STREAMING-UNSIGNED-PAYLOAD-TRAILER",
		"X-Amz-Trailer", "x-amz-checksum-crc32", "X-Amz-Decoded-Content-Length", fmt.Sprint(size),
	}
}

func TestEachWayToUploadAndCopy(t *testing.T) {
	const text = `{"pid":1,"username":"tester"}`
	whole, headers := framed(text, crc32Of(text)), framedHeaders(len(text))
	for _, pattern := range []string{devLocks + "%d.json", historyDir + "shop/dev/dev-%d.history.json"} {
		site := newSite(t)
		r := newRun(t, site.Open())
		key := func(n int) string { return fmt.Sprintf(pattern, n) }
		r.want(200, "PUT", key(1), text, "X-Amz-Content-Sha256", fmt.Sprintf("%x", sha256.Sum256([]byte(text))), "X-Amz-Checksum-Crc32", crc32Of(text))
		r.want(200, "PUT", key(2), whole, headers...)
		r.want(200, "PUT", key(3), "", "X-Amz-Copy-Source", "state/"+strings.ReplaceAll(key(2), "/", "%2F"))

		r.want(400, "PUT", key(4), framed(text, crc32Of("other")), headers...)
		r.want(400, "PUT", key(4), whole[:20], headers...)
		r.want(400, "PUT", key(4), whole[:strings.Index(whole, "x-amz")], headers...)
		r.want(400, "PUT", key(4), whole, framedHeaders(len(text)+1)...)
		r.want(400, "PUT", key(4), text, "X-Amz-Checksum-Crc32", crc32Of("other"))
		r.want(400, "PUT", key(4), text, "X-Amz-Content-Sha256", fmt.Sprintf("%x", sha256.Sum256(nil)))
		r.want(404, "PUT", key(4), "", "X-Amz-Copy-Source", "state/"+key(5))

		if strings.HasPrefix(pattern, historyDir) {
			r = newRun(t, site.Open()) // which opens what the first one sealed
		}
		for n := 1; n <= 3; n++ {
			if got := r.want(200, "GET", key(n), ""); got != text {
				t.Errorf("%s reads %q", key(n), got)
			}
		}
		r.want(404, "GET", key(4), "")
	}
}

func TestChecksumsOfAKnownText(t *testing.T) {
	r := newRun(t, newSite(t).Open())
	// The check values of the three CRCs, which are those of "123456789".
	for name, sum := range map[string]string{"Crc32": "y/Q5Jg==", "Crc32c": "4waSgw==", "Crc64nvme": "rosUhgp5mIg="} {
		r.want(200, "PUT", devLocks+"a.json", "123456789", "X-Amz-Checksum-"+name, sum)
		r.want(400, "PUT", devLocks+"a.json", "123456780", "X-Amz-Checksum-"+name, sum)
	}
}

func TestMultipart(t *testing.T) {
	site := newSite(t)
	r := newRun(t, site.Open())
	text := checkpointOf(strings.Repeat("filler ", 400_000))
	parts := []string{text[:1_500_000], text[1_500_000:2_000_001], text[2_000_001:]}
	upload := func(numbers ...int) string {
		var started struct {
			ID string `xml:"UploadId"`
		}
		if err := xml.Unmarshal([]byte(r.want(200, "POST", devKey+"?uploads", "")), &started); err != nil {
			t.Fatal(err)
		}
		target := devKey + "?uploadId=" + started.ID
		for _, n := range numbers {
			r.want(200, "PUT", fmt.Sprint(target, "&partNumber=", n), parts[n-1])
		}
		return target
	}
	list := func(numbers ...int) string {
		text := "<CompleteMultipartUpload>"
		for _, n := range numbers {
			text += fmt.Sprintf("<Part><PartNumber>%d</PartNumber></Part>", n)
		}
		return text + "</CompleteMultipartUpload>"
	}
	r.want(400, "POST", upload(1, 3), list(1, 3))
	r.want(400, "POST", upload(1, 2, 3), list(1, 2))
	r.want(400, "POST", upload(1, 2), list(1, 2, 3))
	aborted := upload(1, 2, 3)
	r.want(204, "DELETE", aborted, "")
	r.want(400, "POST", aborted, list(1, 2, 3))
	if site.Read(devState) != checkpointOf("stored") {
		t.Fatal("an unfinished upload was stored")
	}
	r.want(200, "POST", upload(3, 1, 2, 1), list(1, 2, 3))
	if site.Read(devState) != text {
		t.Error("the checkpoint is not its parts in order")
	}
	for range maxUploads {
		upload()
	}
	r.want(400, "POST", devKey+"?uploads", "")
}

// FuzzS3 checks that no request crashes the endpoint, makes the stack look
// absent, or changes it other than as it asked, and none at all without write access.
func FuzzS3(f *testing.F) {
	body := checkpointOf("fuzzed")
	for _, method := range []string{"GET", "HEAD", "PUT", "POST", "DELETE"} {
		for _, target := range []string{
			devKey, devKey + ".bak", devKey + "?uploads", devKey + "?uploadId=x&partNumber=1", metaKey, stacksDir + "shop/dev.pulumi-tags",
			stacksDir + "../../environment", devLocks + "a.json", devLocks + rivalFile, historyDir + "shop/dev/dev-1.history.json",
			backupsDir + "shop/dev/dev.1.json", "?list-type=2&delimiter=/&max-keys=1&prefix=" + stacksDir, "?list-type=2&prefix=" + devLocks,
		} {
			f.Add(method, target, body, "X-Id", "", false)
			f.Add(method, target, body, "X-Id", "", true)
		}
	}
	f.Add("PUT", devKey, framed(body, crc32Of(body)), "Content-Encoding", "aws-chunked", false)
	f.Add("PUT", devKey, "", "X-Amz-Copy-Source", "state/"+metaKey, false)
	f.Add("PUT", stacksDir+"shop/copy.json", "", "X-Amz-Copy-Source", "state%2F"+devKey, false)
	f.Add("GET", devKey, "", "Range", "bytes=1-", false)

	f.Fuzz(func(t *testing.T, method, target, body, header, value string, readOnly bool) {
		site := newSite(t)
		before := fmt.Sprint(site.Bucket.Snapshot())
		r := newRun(t, site.Open())
		r.backend.opts.ReadOnly = readOnly
		status := r.send(method, target, body, header, value).Code
		_ = r.close()
		key, _, _ := strings.Cut(target, "?")
		stat := site.Open().Stat(t.Context(), state.Name{Path: devState})
		switch unchanged := site.Read(devState) == checkpointOf("stored"); {
		case status >= 500, status == 404 && key == devKey && method != "PUT":
			t.Errorf("got %d", status)
		case readOnly && fmt.Sprint(site.Bucket.Snapshot()) != before:
			t.Error("a run without write access changed the store")
		case !unchanged && (key != devKey || status >= 300 || method != "PUT" && method != "DELETE"):
			t.Errorf("the stack changed, after a %d", status)
		case stat.Lock != nil:
			t.Error("the lock outlived the run")
		}
	})
}
