package mask

import (
	"bytes"
	"slices"
	"sort"
)

// An automaton is an Aho-Corasick matcher whose nodes are made when the input
// first reaches them. Secrets are long and rarely printed, so most never are.
type automaton struct {
	patterns []string // sorted and distinct
	nodes    []node
	labels   []byte // the byte that leads to each node
	pending  []int32
}

// A node stands for the first depth bytes of patterns[first:end].
type node struct {
	first, end, depth int32

	// The rest is set by prepare.
	fallback   int32 // the node for the longest proper suffix
	match      int32 // the length of the longest pattern that ends here
	firstChild int32
	children   int16
	prepared   bool
}

const root = 0

func newAutomaton(patterns []string) *automaton {
	a := &automaton{patterns: patterns, nodes: []node{{end: int32(len(patterns))}}, labels: []byte{0}}
	a.prepare(root, root)
	return a
}

// text returns the bytes that state stands for.
func (a *automaton) text(state int32) string {
	n := &a.nodes[state]
	return a.patterns[n.first][:n.depth]
}

// growing returns the longest suffix of state that more input could extend.
func (a *automaton) growing(state int32) int32 {
	for a.nodes[state].children == 0 {
		state = a.nodes[state].fallback
	}
	return state
}

// step returns the state after c. That state and all its fallbacks are prepared.
func (a *automaton) step(state int32, c byte) int32 {
	next := int32(root)
	for {
		n := &a.nodes[state]
		if i := bytes.IndexByte(a.labels[n.firstChild:][:n.children], c); i >= 0 {
			child := n.firstChild + int32(i)
			if a.nodes[child].prepared {
				next = child
				break
			}
			a.pending = append(a.pending, child)
		}
		if state == root {
			break
		}
		state = n.fallback
	}
	for _, child := range slices.Backward(a.pending) {
		a.prepare(child, next)
		next = child
	}
	a.pending = a.pending[:0]
	return next
}

func (a *automaton) prepare(state, fallback int32) {
	n := a.nodes[state]
	n.prepared, n.fallback, n.match, n.firstChild = true, fallback, a.nodes[fallback].match, int32(len(a.nodes))
	first := n.first
	if len(a.patterns[first]) == int(n.depth) {
		n.match = n.depth
		first++
	}
	for first < n.end {
		rest := a.patterns[first:n.end]
		label := rest[0][n.depth]
		end := first + int32(sort.Search(len(rest), func(i int) bool { return rest[i][n.depth] > label }))
		a.nodes = append(a.nodes, node{first: first, end: end, depth: n.depth + 1})
		a.labels = append(a.labels, label)
		n.children++
		first = end
	}
	a.nodes[state] = n
}
