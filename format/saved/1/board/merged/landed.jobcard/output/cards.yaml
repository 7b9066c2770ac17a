[{id: follow-up, spec: Follow up., depends_on: [held]}]
