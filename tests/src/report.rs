//! The counters in the JSON of `farblock status` and `farblock bench`.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::Sandbox;

/// One reading of an end's counters.
#[derive(Clone, Debug)]
pub struct Counters(BTreeMap<String, u64>);

impl Counters {
    /// The `counters` object of a report.
    #[track_caller]
    pub fn of(report: &Value) -> Self {
        match serde_json::from_value(report["counters"].clone()) {
            Ok(counters) => Self(counters),
            Err(error) => panic!("no counters ({error}) in {report:#}"),
        }
    }

    /// The value of a counter that must exist.
    #[track_caller]
    pub fn get(&self, name: &str) -> u64 {
        match self.0.get(name) {
            Some(&value) => value,
            None => panic!("no counter {name} in {self:?}"),
        }
    }

    /// How far each has risen since an earlier reading.
    pub fn since(&self, earlier: &Self) -> Self {
        let rise = |(name, now): (&String, &u64)| (name.clone(), now - earlier.get(name));
        Self(self.0.iter().map(rise).collect())
    }
}

impl Sandbox {
    /// Runs `farblock bench`, and returns its report.
    #[track_caller]
    pub fn bench(&self, url: &str, options: &str) -> Value {
        self.json(&format!(
            "farblock bench {url} --json {} {options}",
            self.across_cable(url)
        ))
    }
}
