package stores

import "testing"

func TestInto(t *testing.T) {
	for line, want := range map[string]Strength{
		"    self.log.append(loss)":             Adds,
		`log["val"].extend(rows)`:               Adds,
		`log[f"shard-{step}"] = classify(x)`:    Adds,
		"log += loss":                           Accumulates,
		"self.log = torch.cat([self.log, new])": Accumulates,
		"out, log = cell(x, log)":               Accumulates,
		"self.log = []":                         Assigns,
		"catalog.append(loss)":                  None,
		"if log[0] == 3:":                       None,
		"print(log)":                            None,
	} {
		if got := Into("log")(line); got != want {
			t.Errorf("%q: got %d, want %d", line, got, want)
		}
		if want == Adds && !Matches(line) {
			t.Errorf("%q is not matched", line)
		}
	}
	for _, line := range []string{"# log.append(x)", "x = 3", `TOKEN = "secret"`, "if a.b == c:"} {
		if Matches(line) {
			t.Errorf("%q is matched", line)
		}
	}
}
