package bench

import (
	"bytes"
	"net"
	"regexp"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

const (
	roundTrip      = 25 * time.Millisecond
	bytesPerSecond = 100e6 / 8

	packetSize = 16 << 10
	// sendAhead is how far a connection may queue ahead of the wire, so that a late wake-up leaves no gap on it.
	sendAhead = 5 * time.Millisecond
)

// A link is a network between this machine and its services. All connections
// share its bandwidth, in each direction, and a new one costs a round trip.
type link struct {
	up, down wire
	// onRequest, if set, hears the first line of each plain HTTP request as it is sent.
	onRequest atomic.Pointer[func(line string)]
	// connections counts those that were opened.
	connections atomic.Int64

	fronts map[string]string
}

// A wire is one direction of a link.
type wire struct {
	mu    sync.Mutex
	free  time.Time
	bytes atomic.Int64
}

// send queues size bytes, and returns when the last of them leaves.
func (w *wire) send(size int) time.Time {
	w.bytes.Add(int64(size))
	w.mu.Lock()
	defer w.mu.Unlock()
	if now := time.Now(); w.free.Before(now) {
		w.free = now
	}
	w.free = w.free.Add(time.Duration(float64(size) / bytesPerSecond * float64(time.Second)))
	return w.free
}

var loopbackAddress = regexp.MustCompile(`127\.0\.0\.1:\d+`)

// across replaces each loopback address in text with one that reaches it over the link.
func (l *link) across(t testing.TB, text string) string {
	return loopbackAddress.ReplaceAllStringFunc(text, func(target string) string {
		if l.fronts[target] == "" {
			l.fronts[target] = l.listen(t, target)
		}
		return l.fronts[target]
	})
}

func (l *link) listen(t testing.TB, target string) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go l.connect(client.(*net.TCPConn), target)
		}
	}()
	return listener.Addr().String()
}

func (l *link) connect(client *net.TCPConn, target string) {
	defer client.Close()
	l.connections.Add(1)
	time.Sleep(roundTrip)
	server, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	defer server.Close()
	var directions sync.WaitGroup
	directions.Go(func() { l.up.carry(client, server.(*net.TCPConn), l.overhear) })
	l.down.carry(server.(*net.TCPConn), client, func([]byte) {})
	directions.Wait()
}

func (l *link) overhear(data []byte) {
	if hear := l.onRequest.Load(); hear != nil {
		if line, _, found := bytes.Cut(data, []byte(" HTTP/1.1\r\n")); found {
			(*hear)(string(line))
		}
	}
}

// carry copies one direction of a connection until it ends.
func (w *wire) carry(from, to *net.TCPConn, overhear func([]byte)) {
	type packet struct {
		data    []byte
		arrives time.Time
	}
	inFlight := make(chan packet, 256)
	go func() {
		defer close(inFlight)
		for buffer := make([]byte, packetSize); ; {
			n, err := from.Read(buffer)
			if err != nil {
				return
			}
			overhear(buffer[:n])
			leaves := w.send(n)
			inFlight <- packet{bytes.Clone(buffer[:n]), leaves.Add(roundTrip / 2)}
			time.Sleep(time.Until(leaves) - sendAhead)
		}
	}()
	for p := range inFlight {
		time.Sleep(time.Until(p.arrives))
		if _, err := to.Write(p.data); err != nil {
			from.Close()
		}
	}
	_ = to.CloseWrite()
}
