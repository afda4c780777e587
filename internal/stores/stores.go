// Package stores recognises, by their text, the lines of a program that put a value somewhere
// lasting. Such a line allocates nothing, so no stack leads to it, yet it is the one to change.
package stores

import (
	"regexp"
	"strings"
)

const (
	subscripts = `(?:\[.*\])?`
	adding     = `\.(?:[aA]ppend|appendleft|extend|insert|add|update|setdefault|put|put_nowait|push)\(`
	assigning  = `\s*(?:[-+*/]?=)[^=]`
)

var anyStore = regexp.MustCompile(adding + `|\+=|^\s*[\w.]+(?:\.\w+|\[.*\])` + assigning)

// Matches reports whether a line adds to a container, or assigns to an attribute or an element.
func Matches(line string) bool {
	return anyStore.MatchString(line) && !strings.HasPrefix(strings.TrimSpace(line), "#")
}

var conversion = regexp.MustCompile(`\.(?:item|tolist|detach)\(\)|\b(?:float|int|str|len)\(`)

// Converts reports whether a line takes a value out of its tensor or graph, which makes it the
// less likely of two to be at fault.
func Converts(line string) bool { return conversion.MatchString(line) }

// Strength says how surely a line is what makes a variable or attribute grow.
type Strength int

// The strengths, weakest first.
const (
	None        Strength = iota
	Assigns              // name = ...
	Accumulates          // name += ..., or name = f(name)
	Adds                 // name.append(...), or name[key] = ...
)

// Into returns a judge of how a line stores into the variable or attribute called name.
func Into(name string) func(line string) Strength {
	word := `(?:^|\W)` + regexp.QuoteMeta(name)
	adds := regexp.MustCompile(word + `(?:` + subscripts + adding + `|\[.*\]` + assigning + `)`)
	augments := regexp.MustCompile(word + `\s*[-+*/]=`)
	assigns := regexp.MustCompile(`^[\w\s.,()]*?\b` + regexp.QuoteMeta(name) + `\b[\w\s.,)]*=([^=].*)`)
	mentions := regexp.MustCompile(word + `\b`)
	return func(line string) Strength {
		if !strings.Contains(line, name) {
			return None
		}
		switch assigned := assigns.FindStringSubmatch(line); {
		case adds.MatchString(line):
			return Adds
		case augments.MatchString(line), assigned != nil && mentions.MatchString(assigned[1]):
			return Accumulates
		case assigned != nil:
			return Assigns
		}
		return None
	}
}
