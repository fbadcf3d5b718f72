package cloud

import (
	"maps"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"
)

func TestARefusalIsJSONThatIsNotCached(t *testing.T) {
	reply := httptest.NewRecorder()
	Refuse(reply, http.StatusUnauthorized, "code", "reason")
	const want = `{"error":"code","error_description":"pillion: reason"}` + "\n"
	if reply.Code != http.StatusUnauthorized || reply.Body.String() != want || reply.Header().Get("Cache-Control") != "no-store" {
		t.Errorf("got %d %v %s", reply.Code, reply.Header(), reply.Body)
	}
}

func TestSetAllSkipsAnEmptyValue(t *testing.T) {
	variables := map[string]string{}
	SetAll(variables, "x", "A", "B")
	SetAll(variables, "", "B", "C")
	if !maps.Equal(variables, map[string]string{"A": "x", "B": "x"}) {
		t.Errorf("got %v", variables)
	}
}

func TestSecondsLeftIsNeverZero(t *testing.T) {
	if left := SecondsLeft(time.Time{}); left != 1 {
		t.Errorf("got %d", left)
	}
}
