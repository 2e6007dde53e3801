//! This file inspects and rewrites the syntax tree of a selector before it is evaluated.

use std::mem;

use cel::common::ast::{CallExpr, EntryExpr, Expr, IdedExpr, LiteralValue, MapExpr, operators};

use super::{
    cost::METER,
    functions::{EQUAL, FORMAT_ARGUMENTS, GIVE_UP, MATCHES},
};
use crate::model::IDENTITY_ATTRIBUTES;

/// The cost of compiling a regular expression.
const REGEX_COST: u64 = 500;

pub fn node(expr: Expr) -> IdedExpr {
    IdedExpr { id: 0, expr }
}

/// Builds the call `target.name(args)`, or `name(args)` if there is no target.
pub fn call(name: &str, target: Option<IdedExpr>, args: Vec<IdedExpr>) -> IdedExpr {
    node(Expr::Call(CallExpr {
        func_name: name.into(),
        target: target.map(Box::new),
        args,
    }))
}

fn children(parent: &mut IdedExpr) -> Vec<&mut IdedExpr> {
    match &mut parent.expr {
        Expr::Call(call) => {
            let target = call.target.as_deref_mut();
            target.into_iter().chain(&mut call.args).collect()
        }
        Expr::Comprehension(comprehension) => vec![
            &mut comprehension.iter_range,
            &mut comprehension.accu_init,
            &mut comprehension.loop_cond,
            &mut comprehension.loop_step,
            &mut comprehension.result,
        ],
        Expr::List(list) => list.elements.iter_mut().collect(),
        Expr::Select(select) => vec![&mut select.operand],
        Expr::Map(map) => {
            let mut keys_and_values = Vec::new();
            for entry in &mut map.entries {
                if let EntryExpr::MapEntry(pair) = &mut entry.expr {
                    keys_and_values.extend([&mut pair.key, &mut pair.value]);
                }
            }
            keys_and_values
        }
        _ => Vec::new(),
    }
}

fn count_nodes(tree: &mut IdedExpr) -> u64 {
    1 + children(tree).into_iter().map(count_nodes).sum::<u64>()
}

pub fn depth(tree: &mut IdedExpr) -> usize {
    1 + children(tree).into_iter().map(depth).max().unwrap_or(0)
}

/// For the expression `device.field`, the name of the field.
fn device_field(tree: &IdedExpr) -> Option<&str> {
    let Expr::Select(select) = &tree.expr else {
        return None;
    };
    match &select.operand.expr {
        Expr::Ident(name) if name == "device" => Some(&select.field),
        _ => None,
    }
}

/// Whether this is `device.attributes[domain]` or `device.capacity[domain]`.
fn is_domain_lookup(tree: &IdedExpr) -> bool {
    let Expr::Call(call) = &tree.expr else {
        return false;
    };
    let field = call.args.first().and_then(device_field);
    call.func_name == operators::INDEX && matches!(field, Some("attributes" | "capacity"))
}

/// Whether the result can differ between two GPUs of one model. When in doubt, it can.
pub fn reads_identity(tree: &mut IdedExpr) -> bool {
    if device_field(tree).is_some_and(|field| field != "attributes") {
        return false;
    }
    match &mut tree.expr {
        Expr::Ident(name) => name == "device",
        Expr::Select(select) if is_domain_lookup(&select.operand) => {
            // The first child is `device.attributes` itself, and the second is the domain.
            let mut domain = children(&mut select.operand).into_iter().skip(1);
            IDENTITY_ATTRIBUTES.contains(&select.field.as_str()) || domain.any(reads_identity)
        }
        _ => children(tree).into_iter().any(reads_identity),
    }
}

/// Gives the expression Kubernetes' semantics where they differ from plain CEL's. It also meters
/// every loop step, and every operation that can make a value grow.
pub fn adapt_to_kubernetes(tree: &mut IdedExpr) {
    let looks_up_domain = is_domain_lookup(tree);
    for child in children(tree) {
        adapt_to_kubernetes(child);
    }
    match &mut tree.expr {
        // In Kubernetes, an unknown domain is an empty map.
        Expr::Call(lookup) if looks_up_domain => {
            lookup.func_name = operators::OPT_INDEX.into();
            let empty_map = node(Expr::Map(MapExpr::default()));
            *tree = call("orValue", Some(mem::take(tree)), vec![empty_map]);
        }
        Expr::Call(function) if is_of_missing_library(function) => {
            *tree = call(GIVE_UP, None, Vec::new())
        }
        Expr::Call(call) if compares_values(call) => call.func_name = EQUAL.into(),
        Expr::Call(call) if call.func_name == "matches" => {
            call.func_name = MATCHES.into();
            add_meter(tree, REGEX_COST);
        }
        Expr::Call(call) if matches!(&*call.func_name, "find" | "findAll") => {
            add_meter(tree, REGEX_COST);
        }
        Expr::Call(format) if format.func_name == "format" => {
            format.args = vec![call(FORMAT_ARGUMENTS, None, mem::take(&mut format.args))];
            add_meter(tree, 0);
        }
        Expr::Call(call) if call.func_name == operators::ADD || call.target.is_some() => {
            add_meter(tree, 0);
        }
        Expr::List(_) | Expr::Map(_) => add_meter(tree, 0),
        Expr::Comprehension(comprehension) => {
            // Each step may run the whole body.
            let body_cost = count_nodes(&mut comprehension.loop_step);
            add_meter(&mut comprehension.loop_cond, body_cost);
        }
        _ => {}
    }
}

/// Whether this is a call such as `format.uuid()` or `ip.isCanonical(text)`.
fn is_of_missing_library(call: &CallExpr) -> bool {
    let target = call.target.as_ref().map(|target| &target.expr);
    matches!(target, Some(Expr::Ident(name)) if name == "format" || name == "ip")
}

/// Whether this is `==` on values. Comparisons with `type(...)` keep CEL's own operator.
fn compares_values(call: &CallExpr) -> bool {
    let is_type = |argument: &IdedExpr| match &argument.expr {
        Expr::Call(inner) => inner.func_name == "type",
        _ => false,
    };
    call.func_name == operators::EQUALS && !call.args.iter().any(is_type)
}

fn add_meter(tree: &mut IdedExpr, extra_cost: u64) {
    let extra_cost = node(Expr::Literal(LiteralValue::UInt(extra_cost.into())));
    *tree = call(METER, None, vec![mem::take(tree), extra_cost]);
}
