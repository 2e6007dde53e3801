//! This file measures JSON without keeping it, so that a file can be refused before it takes memory.

use std::fmt;

use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

#[derive(Debug, Default, PartialEq)]
pub struct Size {
    pub documents: usize,
    pub values: usize,
    pub depth: usize,
}

const SCALAR: Size = Size {
    documents: 0,
    values: 1,
    depth: 0,
};

impl Size {
    fn add(&mut self, inner: &Self, levels_below: usize) {
        self.values += inner.values;
        self.depth = self.depth.max(inner.depth + levels_below);
    }
}

/// Returns `None` if the text is not a row of JSON documents.
pub fn measure(text: &str) -> Option<Size> {
    let mut total = Size::default();
    for document in serde_json::Deserializer::from_str(text).into_iter() {
        total.add(&document.ok()?, 0);
        total.documents += 1;
    }
    Some(total)
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SCALAR)
    }
}

impl<'de> Visitor<'de> for Size {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element()? {
            self.add(&item, 1);
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        while let Some((IgnoredAny, value)) = fields.next_entry()? {
            self.add(&value, 1);
        }
        Ok(self)
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_str<E>(self, _: &str) -> Result<Self, E> {
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn documents_values_and_levels_are_counted() {
        let size = measure(r#"{"a": [1, null, {"b": "]"}]} true"#);
        assert_eq!(
            size,
            Some(Size {
                documents: 2,
                values: 7,
                depth: 3
            })
        );
        assert_eq!(measure("{a: 1}"), None);
    }
}
