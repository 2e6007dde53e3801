//! These tests run selectors that use Kubernetes' libraries, and check their results.

use std::cell::Cell;

use super::{CEL_COST_LIMIT, SelectorCache, SelectorResult};
use crate::state::fixtures::cluster;

/// `ATTRIBUTES` stands for our driver's attributes of a T4.
fn evaluate(source: &str) -> SelectorResult {
    let source = source.replace("ATTRIBUTES", "device.attributes['gpu.tranche.dev']");
    let budget = Cell::new(CEL_COST_LIMIT);
    let selector = SelectorCache::default().get(&source, &budget).unwrap();
    selector.test(cluster(&["t4"]).one_gpu_per_model()[0], &budget)
}

#[track_caller]
fn assert_true(sources: &[&str]) {
    for source in sources {
        assert_eq!(evaluate(source), SelectorResult::Yes, "{source}");
    }
}

#[track_caller]
fn assert_errors(sources: &[&str]) {
    for source in sources {
        let result = evaluate(source);
        assert!(
            matches!(result, SelectorResult::Error(_)),
            "{source}: {result:?}"
        );
    }
}

#[track_caller]
fn assert_unknown(sources: &[&str]) {
    for source in sources {
        assert_eq!(evaluate(source), SelectorResult::Unknown, "{source}");
    }
}

#[test]
fn comprehensions_take_two_variables() {
    assert_true(&[
        "[0, 1].all(i, v, i == v) && ![0, 2].all(i, v, i == v) && [].all(i, v, false)",
        "ATTRIBUTES.exists(k, v, k == 'smCount' && v == 40) && !{}.exists(k, v, true)",
        "device.attributes.exists(domain, values, has(values.uuid))",
        "[5, 5].existsOne(i, v, i == 1) && ![5, 5].exists_one(i, v, v == 5)",
        "[5, 6].transformList(i, v, i * v) == [0, 6]",
        "[0, 2].transformList(i, v, v > 0, 6 / v) == [3]",
        "[5, 6].transformMap(i, v, v + 1) == {0: 6, 1: 7}",
        "{'a': 1, 'b': 2}.transformMap(k, v, v > 1, k + k) == {'b': 'bb'}",
        "{'a': 1}.transformMapEntry(k, v, {v: k, 2: k}) == {1: 'a', 2: 'a'}",
        "[5, 5].transformMapEntry(i, v, i > 0, {v: i}) == {5: 1}",
        "[[1], [2, 3]].transformList(i, v, v.transformList(j, v, i + j + v)) == [[1], [3, 5]]",
        // A later item decides the result, whatever the error of an earlier one.
        "[0, 1].exists(i, v, 1 / v == 1) && ![0, 1].all(i, v, 1 / v == 2)",
    ]);
    assert_errors(&[
        "[0, 1].all(i, v, 1 / v == 1)",
        "[1, 0].existsOne(i, v, 1 / v == 1)",
        "[5, 5].transformMapEntry(i, v, {v: i}).size() == 1",
        "ATTRIBUTES.index.all(i, v, true)",
    ]);
}

#[test]
fn items_are_found_in_lists_and_strings() {
    assert_true(&[
        "[7, 8, 7].indexOf(7) == 0 && [7, 8, 7].lastIndexOf(7) == 2 && [7].indexOf(8) == -1",
        "'aba'.indexOf('b') == 1 && 'aba'.lastIndexOf('a') == 2",
        "[7, 8].first().value() == 7 && [7, 8].last().value() == 8 && ![].first().hasValue()",
        "optional.unwrap([optional.of(7), optional.none()]) == [7]",
        "[optional.none(), optional.of(7)].unwrapOpt() == [7]",
        "'a1b22'.findAll('[0-9]+') == ['1', '22'] && 'a'.findAll('b') == []",
        "'abc'.findAll('.', 2) == ['a', 'b'] && 'ab'.findAll('.', -1) == ['a', 'b']",
        "'%s:%d'.format(['a', 1]) == 'a:1'",
    ]);
}

#[test]
fn what_cannot_be_reproduced_is_unknown_even_beside_an_error() {
    for source in [
        "format.uuid().validate('a').value()[0] == ''",
        "isURL('s3://a')",
        "url('/?a=b').getQuery().size() == 1",
        "ip.isCanonical('::1')",
        "cidr('10.0.0.0/8').containsIP('10.0.0.1')",
        "'%s'.format([['a']]) == '[a]'",
        "duration('2s') > duration('1s')",
    ] {
        assert_unknown(&[source, &format!("{source} || ATTRIBUTES.colour == 'red'")]);
    }
}

#[test]
fn the_libraries_charge_for_their_work() {
    let text = "a".repeat(1000);
    for body in ["s.findAll('a').size() == 0", "[s].indexOf('') == 0"] {
        assert_unknown(&[&format!(
            "cel.bind(s, '{text}', lists.range(50).exists(i, {body}))"
        )]);
    }
    assert_unknown(&[
        "cel.bind(l, lists.range(50), l.all(a, b, l.all(c, d, l.all(e, f, true))))",
        "lists.range(999).transformMap(i, v, v).size() > 0",
    ]);
}
