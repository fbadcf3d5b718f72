package sim

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/broker/rotate"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/test/rig/memrig"
)

var names = [...]string{"app", "db", "net"}

func nameOf(index int) state.Name { return state.Name{Kind: "tool", Path: names[index]} }

// marker starts every plaintext.
const marker = "tangerine-"

// A world is one schedule's environment, and all that is known of what was done to it.
type world struct {
	site    *memrig.Site
	network *network
	log     *log
	spool   string
	history history
	// relocated is the site with its heads in another store, and relocating is set once someone has tried to move them.
	relocated  memrig.Site
	relocating atomic.Bool

	keys []*memrig.Key
	ring []envelope.Key
	// lastKey is the last of keys that a rotation has taken, and introduced is set for each once that succeeded.
	lastKey    atomic.Int32
	introduced [3]atomic.Bool
	// forced is set once a lock may have been broken. Its holder may then find its base pruned.
	forced    atomic.Bool
	lastValue atomic.Int32

	mu sync.Mutex
	// kept holds the last acknowledged write under each lock.
	kept        []value
	secret      register
	secretReads []secretRead
}

type secretRead struct {
	value      value
	start, end int
}

// A setup is what a schedule has besides its seed.
type setup struct {
	spool string
	// unfenced makes the store ignore the condition on every swap of a head.
	unfenced bool
	traced   bool
}

// simulate runs one schedule.
func simulate(t *testing.T, seed uint64, with setup) *log {
	outcome := &log{traced: with.traced, counts: map[string]int{}}
	synctest.Test(t, func(t *testing.T) {
		rng := rand.New(rand.NewPCG(seed, 0))
		w := newWorld(t, rng, with, outcome)
		// A few of the actions, on a few of the names, collide more often than all of them would.
		var repertoire []func(*session, int)
		for range 3 + rng.IntN(10) {
			repertoire = append(repertoire, actions[rng.IntN(len(actions))])
		}
		var running atomic.Int32
		for id := range 2 + rng.IntN(5) {
			p := &process{id: id + 1, rng: rand.New(rand.NewPCG(seed, uint64(id+1)))}
			running.Add(1)
			go func() {
				defer running.Add(-1)
				w.live(p, repertoire)
			}()
		}
		w.network.run(func() bool { return running.Load() > 0 })
		w.check(rng)
		synctest.Wait()
	})
	return outcome
}

func newWorld(t *testing.T, rng *rand.Rand, with setup, outcome *log) *world {
	site := memrig.NewSite(t, rng.IntN(3) == 0)
	w := &world{site: site, log: outcome, spool: with.spool, secret: register{{}}, network: &network{
		rng: rng, log: outcome,
		faultRate: []float64{0, 0.02, 0.05, 0.12}[rng.IntN(4)], stallRate: []float64{0.02, 0.1}[rng.IntN(2)],
	}}
	w.keys = []*memrig.Key{site.Key, memrig.NewKey("second://key"), memrig.NewKey("third://key")}
	w.ring = []envelope.Key{w.keys[0], w.keys[1], w.keys[2]}
	w.introduced[0].Store(true)
	site.Keys = w.ring
	if rng.IntN(2) == 0 {
		site.History = state.Retention{Versions: 1 + rng.IntN(2)}
	}
	if with.unfenced {
		site.Heads = memrig.Careless{Store: site.HeadsStore, Suffix: "/head"}
	}
	w.relocated = *site
	w.relocated.Heads, w.relocated.HeadsLocation = new(memrig.Store), "mem://relocated"
	w.network.calm.Store(true)
	if rng.IntN(4) > 0 {
		w.open(&process{rng: rng}).writeTimes(0, 1)
	}
	w.network.calm.Store(false)
	return w
}

// open returns nil if the environment does not open.
func (w *world) open(p *process) *session {
	s := &session{world: w, process: p}
	var err error
	if s.engine, err = state.Open(ctx, w.site.Through(w.network.hook(p))); errors.Is(err, state.ErrEnvironmentMoved) {
		s.engine, err = state.Open(ctx, w.relocated.Through(w.network.hook(p)))
	}
	if !s.succeeded("open", err) {
		return nil
	}
	return s
}

// live does a few things in one session, which grows stale as others rotate.
func (w *world) live(p *process, repertoire []func(*session, int)) {
	s := w.open(p)
	for left := 1 + p.rng.IntN(7); s != nil && left > 0 && !p.dead.Load(); left-- {
		if w.relocating.Load() && p.rng.IntN(2) == 0 {
			s = cmp.Or(w.open(p), s)
		}
		repertoire[p.rng.IntN(len(repertoire))](s, []int{0, 0, 0, 0, 1, 1, 2}[p.rng.IntN(7)])
	}
}

// check fixes what the faults left, with no command but those that errors name, and then holds the result to the promises.
func (w *world) check(rng *rand.Rand) {
	s := w.open(&process{rng: rng})
	if s == nil {
		w.log.violation("the environment does not open")
		return
	}
	for name := range names {
		s.unlock(name)
	}
	if w.relocating.Load() {
		s.relocate(0)
		s = cmp.Or(w.open(s.process), s)
	}
	s.fixAll()
	if errors.Is(s.tryReadSecret(), state.ErrRevoked) {
		s.succeeded("secret-rm", s.engine.Delete(ctx, secret))
	}
	if len(s.engine.Generations()) > 1 {
		// Before the rotation is finished, since that would hide a key that was freed too early.
		s.checkVersions()
		_, err := rotate.Run(ctx, s.engine, rotate.Policy{Schedule: schedule(false)}, rotate.Options{IfDue: true})
		if err != nil || len(s.engine.Generations()) > 1 {
			w.log.violation("a second rotation does not finish the first: %v", err)
		}
	}
	s.checkVersions()
	if name := rng.IntN(len(names)); !s.writeTimes(name, 1) {
		w.log.violation("%s cannot be written", names[name])
	}
	if !w.history.linearizable() {
		w.log.violation("a write was lost or forked, or a read was wrong: no order explains %v", &w.history)
	}
	for _, read := range w.secretReads {
		if !w.secret.allows(read.value, read.start, read.end) {
			w.log.violation("the secret read as %+v after %+v", read, w.secret)
		}
	}
}

func (s *session) fixAll() {
	for round, sound := 0, false; !sound; round++ {
		if round == 6 {
			s.log.violation("no command fixes these states: %+v", s.engine.List(ctx))
			return
		}
		sound = true
		for name := range names {
			sound = !s.followAdvice(name, s.tryRead(name)) && sound
		}
	}
}

// checkVersions opens every listed version, in the session and alone, with the keys that are left.
func (s *session) checkVersions() {
	survey, err := s.engine.Inspect(ctx, false, nil)
	if err != nil || len(survey.Problems) > 0 {
		s.log.violation("the store has problems: %v %+v", err, survey)
		return
	}
	found, objects := map[value]bool{}, s.site.Bucket.Snapshot()
	for name, versions := range survey.Versions {
		for _, v := range versions {
			object, err := envelope.Parse([]byte(string(objects["states/"+name+"/versions/"+v.ID])))
			var content *envelope.Content
			if err == nil {
				content, err = s.engine.UnsealAlone(ctx, object)
			}
			if err != nil {
				s.log.violation("version %d of %s does not open: %v", v.Number, name, err)
			}
			found[s.valueOf(content)] = true
		}
	}
	for _, v := range s.kept {
		if s.site.History.Days > 0 && !found[v] {
			s.log.violation("the acknowledged write %d is in no state's history", v)
		}
	}
}

func (w *world) mustKeep(v value) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.kept = append(w.kept, v)
}

func (w *world) newValue() value { return value(w.lastValue.Add(1)) }

func textOf(v value) []byte { return fmt.Append(nil, marker, v) }

func contentOf(v value) *envelope.Content { return envelope.NewContent(textOf(v)) }

func (w *world) parse(text []byte) value {
	v, err := strconv.Atoi(strings.TrimPrefix(string(text), marker))
	if err != nil {
		w.log.violation("%q was read, and never written", text)
	}
	return value(v)
}

func (w *world) valueOf(content *envelope.Content) value {
	if content == nil {
		return empty
	}
	text, _ := content.Bytes()
	return w.parse(text)
}
