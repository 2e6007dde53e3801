//! This file sets up the CEL environment of selectors: the extensions, the macro `cel.bind` and
//! the variable `device`.

use std::{
    cell::Cell,
    collections::HashMap,
    mem,
    sync::{Arc, LazyLock},
};

use cel::{
    Context, Env, ExecutionError, Value,
    common::ast::{Expr, IdedExpr},
    extensions,
    parser::{Macro, MacroExprHelper, ParseError},
};
use tranche_api::names::DRIVER;

use super::{comprehensions, cost, functions, lists, rewrite::call};
use crate::model::{Attribute, CapacityName, Gpu};

const BEGIN_BIND: &str = "@begin";
const END_BIND: &str = "@end";

pub struct Environment {
    pub env: Arc<Env>,
    pub root_context: Context<'static, 'static>,
}

/// `None` if the `cel` crate rejects our declarations. Every result is then unknown.
pub static ENVIRONMENT: LazyLock<Option<Environment>> = LazyLock::new(Environment::new);

impl Environment {
    fn new() -> Option<Self> {
        let mut env = Env::stdlib();
        env.add_extension(extensions::strings).ok()?;
        env.add_extension(extensions::lists).ok()?;
        env.add_macro(Macro::receiver("bind", 3, expand_bind))
            .ok()?;
        comprehensions::declare_macros(&mut env).ok()?;
        lists::declare_overloads(&mut env).ok()?;
        let env = Arc::new(env);

        let mut root_context = Context::with_env(env.clone());
        functions::register(&mut root_context).ok()?;
        comprehensions::register(&mut root_context).ok()?;
        lists::register(&mut root_context).ok()?;
        root_context.add_function(cost::METER, cost::meter).ok()?;
        root_context.add_function(BEGIN_BIND, begin_bind).ok()?;
        root_context.add_function(END_BIND, end_bind).ok()?;
        Some(Self { env, root_context })
    }
}

thread_local! {
    /// How many values of `cel.bind` began to be evaluated and did not finish.
    static UNFINISHED_BINDS: Cell<u64> = const { Cell::new(0) };
}

fn begin_bind() -> u64 {
    UNFINISHED_BINDS.replace(UNFINISHED_BINDS.get() + 1)
}

fn end_bind(unfinished_before: u64, value: Value) -> Result<Value, ExecutionError> {
    UNFINISHED_BINDS.set(unfinished_before);
    Ok(value)
}

/// Whether the value of a `cel.bind` has failed on this thread since the last call.
///
/// We evaluate such a value at once, but the scheduler does so only if it is used. So we cannot
/// tell whether the scheduler would fail too.
pub fn take_bind_failure() -> bool {
    UNFINISHED_BINDS.replace(0) > 0
}

/// Expands `cel.bind(name, value, body)`.
#[expect(clippy::ptr_arg, reason = "the parser sets this signature")]
fn expand_bind(
    _: &mut MacroExprHelper,
    target: &mut Option<IdedExpr>,
    arguments: &mut Vec<IdedExpr>,
) -> Result<Option<IdedExpr>, ParseError> {
    let receiver = target.as_ref().map(|target| &target.expr);
    if !matches!(receiver, Some(Expr::Ident(namespace)) if namespace == "cel") {
        return Ok(None);
    }
    let [name, value, body] = &mut arguments[..] else {
        return Ok(None);
    };
    let Expr::Ident(name) = &name.expr else {
        return Ok(None);
    };
    let begin = call(BEGIN_BIND, None, Vec::new());
    let value = call(END_BIND, None, vec![begin, mem::take(value)]);
    Ok(Some(comprehensions::bind(name, value, mem::take(body))))
}

/// The value of the variable `device`.
pub fn device_value(gpu: &Gpu) -> Value {
    let mut attributes: HashMap<&str, HashMap<&str, Value>> = HashMap::new();
    for (name, attribute) in gpu.attributes() {
        let (domain, name) = name.split_once('/').unwrap_or((DRIVER, name));
        attributes
            .entry(domain)
            .or_default()
            .insert(name, attribute_value(attribute));
    }
    let mut capacity = HashMap::new();
    for name in CapacityName::ALL {
        if gpu.model.policy(name).is_some() {
            capacity.insert(
                name.as_str(),
                functions::quantity_value(gpu.model.total[name]),
            );
        }
    }
    let fields = [
        ("driver", DRIVER.into()),
        ("attributes", attributes.into()),
        ("capacity", HashMap::from([(DRIVER, capacity)]).into()),
        ("allowMultipleAllocations", Value::Bool(gpu.model.shareable)),
    ];
    HashMap::from(fields).into()
}

fn attribute_value(attribute: &Attribute) -> Value {
    match attribute {
        Attribute::Int(number) => Value::Int(*number),
        Attribute::Bool(flag) => Value::Bool(*flag),
        Attribute::Text(text) => Value::from(&**text),
        Attribute::Version(text) => functions::version_value(text).unwrap_or(Value::Null),
    }
}
